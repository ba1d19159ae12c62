"""Every private API that `inside/` uses, each named once, under a public name.

    cpython/         the interpreter and its standard library
    torch/           PyTorch
    other_libraries  Lightning, Transformers, gRPC and SymPy

These modules import nothing from the rest of `inside/`, and never a framework. A constant holds the name of a
function that the probe patches or looks for on the stack. An alias is used where a wrapper would add a frame.
`c_signal`, `c_socket` and the like are the C modules behind `signal` and `socket`, which load without their imports.

`tests/unit/inside/` runs each of them against the real thing.
"""
