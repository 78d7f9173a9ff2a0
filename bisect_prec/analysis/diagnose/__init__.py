"""Why it is there. Each cause is a counterfactual run, and the result is a Finding."""
