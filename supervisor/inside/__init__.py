"""What runs in the job's own Python processes.

That may be another Python, 3.9 or later, without rankwarden installed, so this package imports
nothing from the rest of rankwarden. At start-up it imports only built-in modules and `os`: anything
more would cost every process time, and could shadow a module of the script's own.

Start at `probe.py`. `warm/` is the template, `pool/` the loader pools, `exec/` what `rankwarden exec`
loads, and `compat/` names all private APIs.
"""
