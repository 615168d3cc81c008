"""Lists the files below a folder, and finds the image that an annotation refers to."""

import collections
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from data_io.base.errors import BadExample, UserError, abridged
from data_io.base.splits import split_named, splits_of_folders
from data_io.base.text import clean_name
from data_io.hints import Hints
from data_io.images.image_files import IMAGE_EXTENSIONS
from data_io.storage import files, ownership
from data_io.storage.failures import os_storage_errors

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"}
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM.{4}\0{4}", re.S
)
_SIGNATURE_BYTES = 12
_FILES_TO_TRY = 20

# Part of the message for an image that is missing, by which `layouts` recognises that fault.
IS_NOT_BELOW = "is not below"


def walk(folder: str) -> Iterator[str]:
    """Yields the files below `folder` in sorted order, except hidden ones and Lockstep's own."""
    return _walk_local(folder, ancestors=()) if files.is_local(folder) else _walk_remote(folder)


def _walk_remote(folder: str) -> Iterator[str]:
    names = files.list_names(folder)
    lockstep_files = ownership.written_by_lockstep(names)
    for name in names:
        if name.startswith(".") or name.lower() in _SYSTEM_FILES or name in lockstep_files:
            continue
        path = f"{folder}/{name}"
        if files.is_folder(path):
            yield from _walk_remote(path)
        else:
            yield path


def _walk_local(folder: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    """Yields the files below a folder. It follows links, but none back to or above `ancestors`."""
    real_path = os.path.join(os.path.realpath(folder), "")
    if any(ancestor.startswith(real_path) for ancestor in ancestors):
        return
    try:
        with os_storage_errors(folder):
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    lockstep_files = ownership.written_by_lockstep({entry.name for entry in entries})
    for entry in entries:
        name = entry.name
        if name.startswith(".") or name.lower() in _SYSTEM_FILES or name in lockstep_files:
            continue
        is_link = entry.is_symlink()
        is_folder = files.is_folder(entry.path) if is_link else entry.is_dir()
        if is_folder:
            yield from _walk_local(entry.path, (*ancestors, real_path))
        elif not is_link or files.exists(entry.path) or has_image_name(entry.path):
            yield entry.path  # A broken link to an image is kept, so that it gets reported.


def has_image_name(path: str) -> bool:
    """Returns whether `path` has the extension of an image."""
    return path.lower().endswith(IMAGE_EXTENSIONS)


def is_image(path: str) -> bool:
    """Whether `path` has an image's extension or signature. A damaged one is reported later."""
    if has_image_name(path):
        return True
    if not os.path.isfile(path):
        return False
    return bool(_IMAGE_SIGNATURE.match(files.read_range(path, 0, _SIGNATURE_BYTES)))


def all_end_with(paths: Iterable[str], *extensions: str) -> bool:
    """Returns whether every path has one of the lower-case `extensions`, in any case."""
    return all(path.lower().endswith(extensions) for path in paths)


def stem_of(path: str) -> str:
    """Returns a file's name without its folders and its extension."""
    return os.path.splitext(os.path.basename(path))[0]


def printable_path(path: str) -> str:
    """Returns `path` as valid text, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


class _MatchScore(NamedTuple):
    """How well an image fits a reference to it. Earlier fields count for more."""

    matching_parents: int  # Trailing folders that its path shares with the reference.
    nearby_folders: int  # Folders in its path that the annotation's path has too.
    is_in_nearby_split: bool  # Whether the annotation's path names its split.


class Tree:
    """The files below a folder, listed once and only when they are first needed.

    Attributes:
        root: The folder.
        hints: What is known about how to read the data.
        image_root: The folder that holds the images: `root`, unless `--images` names another.
    """

    def __init__(self, root: str, hints: Hints = Hints()) -> None:  # noqa: B008
        self.root = root
        self.hints = hints
        self.image_root = files.absolute(hints.images) if hints.images else root
        if hints.images and not files.is_folder(self.image_root):
            raise UserError(f"--images is {hints.images}, which is not a folder. Check the path.")

    @functools.cached_property
    def paths(self) -> list[str]:
        """Every file below `root`."""
        return list(walk(self.root))

    @functools.cached_property
    def images(self) -> list[str]:
        """The images below `image_root`."""
        paths = self.paths if self.image_root == self.root else walk(self.image_root)
        return [path for path in paths if is_image(path)]

    @functools.cached_property
    def non_images(self) -> list[str]:
        """The files below `root` that are not named as images."""
        return [path for path in self.paths if not has_image_name(path)]

    def set_aside(self, paths: Iterable[str]) -> None:
        """Removes `paths`, such as masks, from `images`."""
        if excluded := set(paths):
            self.images = [path for path in self.images if path not in excluded]

    def files_ending(self, *endings: str) -> list[str]:
        """Returns the files, other than images, whose lower-case paths have one of `endings`."""
        return [path for path in self.non_images if path.lower().endswith(endings)]

    def files_of_kind(self, ending: str, is_of_kind: Callable[[str], bool]) -> list[str]:
        """Returns the files with that ending that pass a test, unless all the first few fail it."""
        paths = self.files_ending(ending)
        has_any = any(map(is_of_kind, paths[:_FILES_TO_TRY]))
        return list(filter(is_of_kind, paths)) if has_any else []

    def relative(self, path: str) -> str:
        """Returns `path` as printable text, relative to whichever of the two roots holds it."""
        for root in (self.root, self.image_root):
            prefix = os.path.join(root, "")
            if path.startswith(prefix):
                return printable_path(path[len(prefix) :])
        return printable_path(path)

    def folder_of(self, path: str) -> str:
        """Returns the relative path of a file's folder."""
        return os.path.dirname(self.relative(path))

    def split_of(self, path: str) -> str | None:
        """Returns the split that a file's folders are named for, if any."""
        return self._split_by_folder.get(os.path.dirname(path))

    def has_image_called(self, reference: str) -> bool:
        """Returns whether any image has the file name in `reference`, with or without extension."""
        name = reference.replace("\\", "/").rpartition("/")[2]
        return clean_name(name).lower() in self._images_by_name

    def find_image(self, reference: str, near: str = "", beside: str | None = None) -> str:
        """Returns the path of the image that a list or an annotation refers to.

        Args:
            reference: The path as written. It may lack folders or the extension, or start with
                another machine's folders.
            near: Folder names, joined by slashes. Among equal matches, an image below those
                folders, or in a split that they name, is preferred.
            beside: The file that holds the reference. Its folder is tried first.

        Raises:
            BadExample: If no image matches, or several match equally well.
        """
        reference = reference.replace("\\", "/")
        starts = [self.image_root]
        if beside and self.image_root == self.root:
            starts.insert(0, os.path.dirname(beside))
        for start in starts:
            path = os.path.join(start, reference)
            if os.path.isfile(path):
                return os.path.normpath(path)
        return self._search_by_name(reference, near)

    def _search_by_name(self, reference: str, near: str) -> str:
        *written_folders, name = clean_name(reference).lower().split("/")
        not_found = BadExample(f"the image '{reference}' {IS_NOT_BELOW} {self.image_root}")
        candidates = self._images_by_name.get(name)
        if not candidates:
            raise not_found
        near_folders = set(near.lower().split("/"))
        near_splits = {split_named(folder) for folder in near_folders} - {None}

        def score(path: str) -> _MatchScore:
            folders = clean_name(self.relative(path)).lower().split("/")[:-1]
            return _MatchScore(
                matching_parents=_common_suffix_length(folders, written_folders),
                nearby_folders=len(near_folders.intersection(folders)),
                is_in_nearby_split=self.split_of(path) in near_splits,
            )

        scores = {path: score(path) for path in candidates}
        best = max(scores.values())
        matches = [path for path in candidates if scores[path] == best]
        if len(matches) > 1:
            raise BadExample(
                f"'{reference}' could be any of {abridged(matches, 3)}; give its path, or --images"
            )
        # If there is a folder `cats`, then `cats/1.jpg` is missing, and does not mean `dogs/1.jpg`.
        is_in_another_folder = written_folders and not best.matching_parents
        if is_in_another_folder and written_folders[-1] in self._image_folder_names:
            raise not_found
        return matches[0]

    @functools.cached_property
    def _split_by_folder(self) -> dict[str, str | None]:
        folders = {os.path.dirname(path) for path in [*self.paths, *self.images]}
        # `folder_of` takes the path of a file, so each folder gets a dummy one.
        relative = {folder: self.folder_of(os.path.join(folder, "any_file")) for folder in folders}
        splits = splits_of_folders(relative.values())
        return {folder: splits[relative[folder]] for folder in folders}

    @functools.cached_property
    def _image_folder_names(self) -> set[str]:
        return {clean_name(os.path.basename(os.path.dirname(path))).lower() for path in self.images}

    @functools.cached_property
    def _images_by_name(self) -> dict[str, list[str]]:
        """The images by lower-case file name, both with and without the extension."""
        images_by_name = collections.defaultdict(list)
        for path in self.images:
            name = clean_name(os.path.basename(path)).lower()
            for key in {name, os.path.splitext(name)[0]}:
                images_by_name[key].append(path)
        return images_by_name


def _common_suffix_length(first: Sequence[str], second: Sequence[str]) -> int:
    length = 0
    for left, right in zip(reversed(first), reversed(second), strict=False):
        if left != right:
            break
        length += 1
    return length
