"""From a study to its report: where the error starts, and why."""
