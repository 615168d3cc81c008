"""Compiles the native kernel into the package. If that cannot be done, the install goes on."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeKernel(BuildHookInterface):
    """The build hook that adds the compiled kernel to the wheel."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Importing the package would need its dependencies, which the build does not have.
        build = runpy.run_path(f"{self.root}/data_io/images/native/build.py")
        library: Path = build["FOLDER"] / build["library_name"]()
        for stale_library in build["FOLDER"].glob("kernel-*.so"):
            stale_library.unlink()
        try:
            build["build"](library)
        except build["CannotBuild"] as cause:
            self.app.display_warning(f"Installing without the native kernel: {cause}.")
            return
        build_data["artifacts"].append(str(library.relative_to(self.root)))
        build_data.update(pure_python=False, infer_tag=True)
