"""Many runs from one file: the plan, running one of them, and running them all."""
