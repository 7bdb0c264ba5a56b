"""`atarilab check`: does every trainer give the right numbers on this machine, resume, and run at a fair speed?"""
