"""Warm starts. The cold run is the specification; docs/warm-starts.md has the rules.

    leading     the imports that lead the script, which the template may load with no further proof
    watch       in a rank: notes each later import, and what the script had changed by then (`baseline`)
    recorder    in the template: repeats an import, and notes what it reads and does as a `layer`
    objections  whether those changes could have made a difference to that layer
    hidden      in a warm rank: asks for objections again, and only then shows the layer

What a cold rank loads (`watch` and all that it imports) keeps to built-in modules.
"""
