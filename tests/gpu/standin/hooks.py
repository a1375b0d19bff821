"""Replaces functions of CuPy's compiled bindings, for Python and Cython callers alike.

CuPy links CUDA's runtime statically, so there is no library to swap. But its modules call each
other through the capsules in `__pyx_capi__`, which they read when they are imported. This is
private machinery, and the reason that the tests pin CuPy's versions.
"""

import ctypes

_C_TYPES = {
    "PyObject *": ctypes.py_object,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "size_t": ctypes.c_size_t,
    "intptr_t": ctypes.c_ssize_t,
}


def _python_api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_capsule_name = _python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_new_capsule = _python_api(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)
_keep_forever = _python_api("Py_IncRef", None, ctypes.py_object)


def replace_functions(module, replacements, faults):
    """Each method of `replacements` takes the place of the function of its name in `module`."""
    for name in vars(type(replacements)):
        # No version of CuPy has them all.
        if not name.startswith("__") and name in module.__pyx_capi__:
            function = getattr(replacements, name)
            setattr(module, name, function)
            signature = _capsule_name(module.__pyx_capi__[name])
            module.__pyx_capi__[name] = _capsule(function, signature, faults)


def _capsule(function, signature, faults):
    result, _, listed = signature.decode().removesuffix(")").partition("(")
    # Cython's own trailing arguments are left unread, which the C calling convention allows.
    declared = listed.partition("int __pyx_skip_dispatch")[0].split(", ")
    arguments = [_C_TYPES[argument] for argument in declared if argument not in ("", "void")]
    returns = ctypes.py_object if result.endswith("*") else _C_TYPES[result.strip()]

    def call(*values):
        try:
            return function(*values)
        except BaseException as error:
            # An exception cannot cross a ctypes callback.
            faults.append(f"{function.__name__}: {error!r}")
            return None if returns is ctypes.py_object else 0

    callback = ctypes.PYFUNCTYPE(returns, *arguments)(call)
    # CuPy's destructors call in while the interpreter shuts down.
    _keep_forever((callback, signature))
    return _new_capsule(ctypes.cast(callback, ctypes.c_void_p), signature, None)
