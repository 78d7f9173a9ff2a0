"""What real kernels do inside and cannot run, as data: the shipped targets, their risks, and measuring one."""
