"""Warm starts. The cold run is the specification; docs/warm-starts.md has the rules.

    template    the template's main loop; `preloader` loads libraries for it, and `after_fork` and `rank` set up a fork
    leading     the imports at the top of the script, which the template may load with no further proof
    watch       in a rank: reports each later import, and what the script had changed by then (`baseline`)
    recorder    in the template: repeats an import, and records what it reads and does as a `Layer`
    conflicts   whether the script's changes could have made that layer load differently
    hidden      in a warm rank: looks for conflicts again, and only then puts the layer in `sys.modules`

An entry is an import that the template makes. A layer is the modules of one package that one entry loads.
A sighting is a rank's record of one import. A stamp is a file's change time and size.

What a cold rank loads (`watch` and all that it imports) keeps to built-in modules.
"""
