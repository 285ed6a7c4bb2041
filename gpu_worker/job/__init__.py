"""The programs that run beside a job, and outlive every daemon. They need no installed package.

They run from a copy in the state folder, which worker/programs.py makes.
"""
