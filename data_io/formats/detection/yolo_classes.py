"""Finds the names of the class indexes in YOLO's label files."""

import os
from collections.abc import Iterable

from data_io.base.errors import UserError, abridged
from data_io.formats.detection.yolo_config import NameByIndex, YoloConfig
from data_io.formats.listing import require_class_name
from data_io.formats.tree import Tree
from data_io.hints import refuse_ambiguity
from data_io.storage.text_files import read_names

_NAME_LIST_ENDINGS = (".names", "/classes.txt", "/_darknet.labels", "/predefined_classes.txt")


class ClassNames:
    """The class names of a config or, without any, of the list nearest to each label file.

    Attributes:
        paths: The tree's lists of class names, such as classes.txt.
    """

    def __init__(self, tree: Tree, config: YoloConfig | None) -> None:
        self.paths = tree.files_ending(*_NAME_LIST_ENDINGS)
        self._names_by_list: dict[str, NameByIndex] = {}
        for path in self.paths:
            if names := [require_class_name(name, path) for name in read_names(path)]:
                self._names_by_list[path] = dict(enumerate(names))

        # The names for every label file, if one source decides them all.
        self._shared_names = config.names if config else {}
        if not tree.hints.cross_checks:  # Nothing is compared, and the first list wins.
            self._shared_names = next(iter(self._names_by_list.values()), self._shared_names)
        elif config and config.names:
            self._require_lists_match(config)

    def for_label_file(self, label_path: str) -> NameByIndex:
        """Returns the names that apply to one label file, which may be none.

        Raises:
            UserError: If two lists are equally near to the file, and disagree.
        """
        lists = self._names_by_list
        if self._shared_names or not lists:
            return self._shared_names
        nearness = {path: len(os.path.commonpath([path, label_path])) for path in lists}
        greatest = max(nearness.values())
        nearest = [path for path in lists if nearness[path] == greatest]
        longest = max(nearest, key=lambda path: len(lists[path]))
        for path in nearest:
            if _contradicts(lists[path], lists[longest]):
                raise UserError(
                    f"{longest} names the classes {abridged(lists[longest].values(), 5)}, and "
                    f"{path} names them {abridged(lists[path].values(), 5)}. Remove one."
                )
        return lists[longest]

    def all_classes(self, used_labels: Iterable[str]) -> list[str]:
        """Returns every class in order. Without names, they are the indexes up to the last used."""
        lists = [self._shared_names] if self._shared_names else list(self._names_by_list.values())
        if len(lists) == 1:
            return list(lists[0].values())
        if lists:
            return list(dict.fromkeys(name for names in lists for name in names.values()))
        last_index = max(map(int, used_labels), default=0)
        return [str(index) for index in range(last_index + 1)]

    def _require_lists_match(self, config: YoloConfig) -> None:
        for path, names in self._names_by_list.items():
            if _contradicts(names, config.names):
                refuse_ambiguity(
                    f"{config.path} names the classes {abridged(config.names.values(), 5)}, and "
                    f"{path} names them {abridged(names.values(), 5)}",
                    "Correct the first if it is wrong, and otherwise remove the second",
                )


def _contradicts(names: NameByIndex, reference: NameByIndex) -> bool:
    """Returns whether `names` has a class that `reference` lacks or names differently."""
    return not names.items() <= reference.items()
