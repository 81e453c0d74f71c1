"""Started by absolute path. Loads the probe under a name that no module of the user's can have."""

import sys

if __name__ in ("__main__", "_advisor_child"):
    if __name__ == "__main__" and not sys.flags.safe_path:
        del sys.path[0]  # our modules must not shadow anything

    import importlib.util
    import os

    package = importlib.util.spec_from_file_location(
        "_advisor", os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
    )
    assert package
    sys.modules.setdefault(package.name, importlib.util.module_from_spec(package))
    if __name__ == "__main__":
        importlib.import_module("_advisor.probe.process.server").main(*sys.argv[1:])
    else:
        importlib.import_module("_advisor.probe.process.children").enter_fresh_child(*globals()["arguments"])
