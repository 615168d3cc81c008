"""The files below a folder, without what operating systems and Lockstep leave there."""

import collections
import functools
import os
import re
from collections.abc import Iterable, Iterator

from data_io.base.errors import BadExample, UserError, abridged
from data_io.base.splits import split_named, splits_of_folders
from data_io.base.text import clean
from data_io.hints import Hints
from data_io.images import EXTENSIONS
from data_io.storage import files, ownership
from data_io.storage.failures import reaching

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"}
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM.{4}\0{4}", re.S
)


def walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Every visible file, in sorted order. Links are followed unless they lead back up."""
    if not files.is_local(folder):
        ours = ownership.written_by_lockstep(names := files.list_names(folder))
        for name in names:
            if not name.startswith(".") and name not in ours:
                path = f"{folder}/{name}"
                yield from walk(path) if files.is_folder(path) else [path]
        return
    real = os.path.join(os.path.realpath(folder), "")
    if any(ancestor.startswith(real) for ancestor in above):
        return
    try:
        with reaching(folder):
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    ours = ownership.written_by_lockstep({entry.name for entry in entries})
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER or entry.name in ours:
            continue
        if not entry.is_symlink():
            yield from walk(entry.path, (*above, real)) if entry.is_dir() else [entry.path]
        elif files.is_folder(entry.path):
            yield from walk(entry.path, (*above, real))
        elif files.exists(entry.path) or has_image_name(entry.path):
            yield entry.path  # A broken link to an image is a fault to report.


def has_image_name(path: str) -> bool:
    return path.lower().endswith(EXTENSIONS)


def is_image(path: str) -> bool:
    """By its name, so that a damaged image is reported, or else by its content."""
    if has_image_name(path):
        return True
    if not os.path.isfile(path):
        return False
    return bool(_IMAGE_START.match(files.read_range(path, 0, 12)))


def readable(path: str) -> str:
    """A path as valid text, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


class Tree:
    def __init__(self, root: str, hints: Hints = Hints()) -> None:  # noqa: B008
        self.root, self.hints = root, hints
        self.image_root = files.absolute(hints.images) if hints.images else root
        if hints.images and not files.is_folder(self.image_root):
            raise UserError(f"--images is {hints.images}, which is no folder. Check the path.")

    @functools.cached_property
    def paths(self) -> list[str]:
        return list(walk(self.root))

    @functools.cached_property
    def images(self) -> list[str]:
        paths = self.paths if self.image_root == self.root else walk(self.image_root)
        return [path for path in paths if is_image(path)]

    @functools.cached_property
    def others(self) -> list[str]:
        """The files that are not named as images."""
        return [path for path in self.paths if not has_image_name(path)]

    def set_aside(self, paths: Iterable[str]) -> None:
        """From now on these are no images, as masks are none."""
        if aside := set(paths):
            self.images = [path for path in self.images if path not in aside]

    def ending(self, *extensions: str) -> list[str]:
        return [path for path in self.others if path.lower().endswith(extensions)]

    def relative(self, path: str) -> str:
        for root in (self.root, self.image_root):
            if path.startswith(below := os.path.join(root, "")):
                return readable(path[len(below) :])
        return readable(path)

    def folder_of(self, path: str) -> str:
        return os.path.dirname(self.relative(path))

    def split_of(self, path: str) -> str | None:
        """By the folders that a file lies in."""
        return self._splits.get(os.path.dirname(path))

    def has_image_called(self, written: str) -> bool:
        return clean(written.replace("\\", "/").rpartition("/")[2]).lower() in self._by_name

    def find_image(self, written: str, near: str = "", beside: str | None = None) -> str:
        """The image that a list or an annotation means. Raises BadExample.

        `written` may lack folders or the extension, or start with another machine's folders. It is
        first tried from the folder of the file `beside`. Of equal matches, one below a folder or in
        a split that `near` also names is preferred.
        """
        written = written.replace("\\", "/")
        own = [os.path.dirname(beside)] if beside and self.image_root == self.root else []
        for start in (*own, self.image_root):
            if os.path.isfile(direct := os.path.join(start, written)):
                return os.path.normpath(direct)
        *folders, name = clean(written).lower().split("/")
        missing = BadExample(f"the image '{written}' is not below {self.image_root}")
        if not (candidates := self._by_name.get(name, [])):
            raise missing
        hints = set(near.lower().split("/"))
        splits = set(filter(None, map(split_named, hints)))

        def fit(path: str) -> tuple[int, int, bool]:
            own = clean(self.relative(path)).lower().split("/")[:-1]
            alike = [a == b for a, b in zip(own[::-1], folders[::-1], strict=False)]
            return (
                [*alike, False].index(False),
                len(hints & set(own)),
                self.split_of(path) in splits,
            )

        best = max(map(fit, candidates))
        matches = [path for path in candidates if fit(path) == best]
        if len(matches) > 1:
            raise BadExample(
                f"'{written}' could be any of {abridged(matches, 3)}; give its path, or --images"
            )
        # `cats/1.jpg` is missing, not the same as `dogs/1.jpg`, if there is a folder `cats`.
        if folders and not best[0] and folders[-1] in self._image_folders:
            raise missing
        return matches[0]

    @functools.cached_property
    def _splits(self) -> dict[str, str | None]:
        folders = set(map(os.path.dirname, [*self.paths, *self.images]))
        relative = {folder: self.folder_of(os.path.join(folder, "x")) for folder in folders}
        splits = splits_of_folders(relative.values())
        return {folder: splits[name] for folder, name in relative.items()}

    @functools.cached_property
    def _image_folders(self) -> set[str]:
        return {clean(os.path.basename(os.path.dirname(path))).lower() for path in self.images}

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found = collections.defaultdict(list)
        for path in self.images:
            name = clean(os.path.basename(path)).lower()
            for key in {name, os.path.splitext(name)[0]}:
                found[key].append(path)
        return found
