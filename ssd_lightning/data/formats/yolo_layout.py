"""Which images a YOLO data set has in each split, and the label file of each."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from ssd_lightning.data.checks import MISSING_IMAGES, Problems, missing_images_error
from ssd_lightning.data.formats.label_files import (
    OTHER_SPLIT,
    as_text,
    by_folder,
    read_bytes,
    read_lines,
    splits_by_folder,
)
from ssd_lightning.data.formats.reader import LabelCandidates
from ssd_lightning.data.formats.yolo_config import YOLOConfig
from ssd_lightning.data.image_finder import (
    ImageFinder,
    common_parent_folders,
    normalized_stem,
    refuse_unknown_image_format,
)
from ssd_lightning.data.images import IMAGE_SUFFIXES
from ssd_lightning.data.layout import (
    files_by_suffix,
    folder_of,
    in_different_splits,
    split_in_name,
    split_in_path,
    stem_of,
    system_name,
)
from ssd_lightning.errors import UserError, listing

_ROW = re.compile(r"""\s*(#.*\s+)*["'\[]?\d+(\.0*)?([ \t\xa0,;"']+-?[\d.]+([eE][-+]?\d+)?){4}""")
_LAST_IMAGES_FOLDER = re.compile(r"(.*[/\\])(?:images|JPEGImages)(?=[/\\]|$)", re.IGNORECASE)


def starts_with_row(path: str) -> bool:
    """Returns whether a text file starts with a class number and at least four more numbers."""
    return bool(_ROW.match(as_text(read_bytes(path, 512))))


class YOLOLayout:
    """Pairs images with label files, and divides them into splits by the config, by lists, or else by their folders.

    Attributes:
        splits: The paths of each split's images.
        label_of: The label file of each image that has one.
        label_files: The label files that have an image.
    """

    def __init__(self, candidates: LabelCandidates, config: YOLOConfig | None, problems: Problems) -> None:
        self._candidates = candidates
        self._config = config
        self._problems = problems
        self._images = dict.fromkeys(candidates.images)
        self._left_out: set[str] = set()
        self.label_of: dict[str, str] = {}

        stated = self._stated_splits()
        self._images |= dict.fromkeys(image for images in stated.values() for image in images)
        self._pair_with_labels()
        self.label_files = list(self.label_of.values())
        self.splits = self._divide(stated)

    def _stated_splits(self) -> dict[str, list[str]]:
        """Returns the images of each split that the config states, or that a list such as `train.txt` does."""
        sources: dict[str, list[str]] = defaultdict(list)
        if self._config and self._config.splits:
            for split, entries in self._config.splits.items():
                for entry in entries:
                    if found := self._locate(entry, self._config):
                        sources[split].append(found)
                    else:
                        problem = f"Paths in {Path(self._config.path).name} that were not found"
                        self._problems.add_names(problem, [f"{split}: {entry}"])
        if not sources:
            for path in self._candidates.root_files[".txt"]:
                if (name := split_in_name(stem_of(path), exactly=True)) and _is_image_list(path):
                    sources[name].append(path)
        if "test" in sources and sources["test"] == sources.get("train"):
            self._problems.add_names("Test splits left out, because they are the training split", sources.pop("test"))
        return {
            split: list(dict.fromkeys(image for path in paths for image in self._images_in(path)))
            for split, paths in sources.items()
        }

    def _locate(self, entry: str, config: YOLOConfig) -> str | None:
        """Returns the folder or list that a config's entry means, although the data set may have moved since."""
        entry, base = (system_name(text).replace("\\", "/") for text in (entry, config.base))
        home, root = Path(config.path).parent, self._candidates.root
        parts = [part for part in f"{base}/{entry}".split("/") if part not in ("", ".", "..")]
        # The path's end may be looked for elsewhere, but not without the folder that says which split it is.
        own_parts = len([part for part in entry.split("/") if part not in ("", ".", "..")])
        named = [index for index in range(len(parts) - own_parts, len(parts)) if split_in_name(parts[index])]
        last_start = named[-1] if named else len(parts) - min(1, own_parts)
        # Roboflow writes ../train/images for the folder train/images beside its data.yaml.
        places = [home / entry.removeprefix("../")] if entry.startswith("../") and not base else []
        places.append(home / os.path.expanduser(base) / os.path.expanduser(entry))  # noqa: PTH111
        for start in range(last_start + 1):
            places += [folder.joinpath(*parts[start:]) for folder in (home, root, self._candidates.image_root)]
        if self._candidates.image_root != root:
            places = [place for place in places if place.is_relative_to(self._candidates.image_root) or place.suffix]
        found = next((os.path.normpath(place) for place in places if os.path.exists(place)), None)  # noqa: PTH110
        if found and self._candidates.path.is_dir() and not self._is_inside(found):
            self._problems.add_names(f"Paths in {Path(config.path).name} that lead out of data.root", [entry])
        return found

    def _is_inside(self, path: str) -> bool:
        return any(map(Path(path).is_relative_to, (self._candidates.root, self._candidates.image_root)))

    def _images_in(self, source: str) -> list[str]:
        """Returns the images below a folder, or those that a text file lists."""
        if Path(source).is_dir():
            if Path(source).name.lower() == "labels" and Path(source).with_name("images").is_dir():
                source = str(Path(source).with_name("images"))
            prefix = source + os.sep
            return [path for path in self._images if path.startswith(prefix)] or files_by_suffix(Path(source))["image"]
        found = {line: self._listed_image(line, source) for line in read_lines(source) if not line.startswith("#")}
        missing = [f"{source} ({line})" for line, path in found.items() if not path]
        if 2 * len(missing) > len(found) and split_in_name(stem_of(source)) != "test":
            raise UserError(
                f"The image {missing[0]} is missing, as are {len(missing):,} of the {len(found):,} that it lists: "
                "restore them, or name their folder with data.images."
            )
        self._problems.add_names("Listed images that are missing", missing)
        return [path for path in found.values() if path]

    def _listed_image(self, line: str, image_list: str) -> str | None:
        """Returns the file at the stated path, or else the one of that name whose folders agree best with it."""
        stated = system_name(line.strip("\"'")).replace("\\", "/")
        literal = os.path.normpath(os.path.join(folder_of(image_list), stated))  # noqa: PTH118
        if literal in self._images:
            return literal
        name = stated.rpartition("/")[2]
        list_split = split_in_name(stem_of(image_list))
        root = self._candidates.root
        ranks = {
            path: (
                common_parent_folders(stated, path),
                path.endswith(os.sep + name),
                list_split == split_in_path(path, root, exactly=True),
            )
            for path in self._by_stem.get(normalized_stem(name), [])
            if not in_different_splits(stated, path.removeprefix(str(root)))
        }
        best = [path for path, rank in ranks.items() if rank == max(ranks.values())]
        if os.path.isfile(literal) and not (best and ranks[best[0]][0]):  # noqa: PTH113
            return literal
        if len(best) > 1:
            raise UserError(f"{line} in {image_list} could be {listing(best)}: choose the folder with data.images.")
        return best[0] if best else None

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self._images:
            paths[normalized_stem(path)].append(path)
        return paths

    def _pair_with_labels(self) -> None:
        """Looks in the `labels` folder that mirrors `images`, then beside the image, and then anywhere by name."""
        text_files = by_folder(self._candidates.files[".txt"])
        chose_folder = self._candidates.path.is_dir() and self._candidates.path != self._candidates.root
        folded = {folder.casefold(): folder for folder in text_files}
        unpaired_images = []
        for folder, images in by_folder(self._images).items():
            paired_before = len(self.label_of)
            for label_folder in usual_label_folders(folder):
                if label_folder not in text_files:
                    label_folder = folded.get(label_folder.casefold(), label_folder)
                if label_folder not in text_files and not chose_folder and Path(label_folder).is_dir():
                    text_files |= by_folder(files_by_suffix(Path(label_folder))[".txt"])  # it is outside the root
                self._pair_by_name(images, text_files.get(label_folder, []))
            if len(self.label_of) == paired_before:
                unpaired_images += images

        paired = set(self.label_of.values())
        paired_folders = set(map(folder_of, paired))
        spare = [path for paths in text_files.values() for path in paths if path not in paired]
        rows = set(filter(starts_with_row, spare))
        row_folders = set(map(folder_of, rows)) - paired_folders
        if elsewhere := [path for path in spare if folder_of(path) in row_folders]:
            found = ImageFinder(self._candidates.root, unpaired_images).find_for_label_files(elsewhere)
            self.label_of |= {image: path for image, path in zip(found, elsewhere, strict=True) if image}
            paired = set(self.label_of.values())
        self._report_unpaired(sorted(rows - paired), set(map(folder_of, paired)))

    def _pair_by_name(self, images: list[str], text_files: list[str]) -> None:
        """Gives each text file to one image. Exact names go first, and then those that differ in case or accents."""
        if not text_files:
            return
        exact = {stem_of(path): path for path in text_files}
        loose = {normalized_stem(stem): path for stem, path in exact.items()}
        taken = set()
        for is_exact in (True, False):
            for image in images:
                if image in self.label_of:
                    continue
                if is_exact:
                    path = exact.get(stem_of(image)) or exact.get(image.rpartition(os.sep)[2])
                else:
                    path = loose.get(normalized_stem(image))
                if path in taken:
                    self._left_out.add(image)  # such as a.png beside a.jpg: it cannot be taken to have no objects
                elif path:
                    self.label_of[image] = path
                    taken.add(path)

    def _report_unpaired(self, unpaired: list[str], paired_folders: set[str]) -> None:
        if not self.label_of and not unpaired:
            raise UserError(
                f"{self._candidates.path} leads to no YOLO label files: put them in a folder named labels beside the "
                "one named images, or name their folder with data.annotations."
            )
        in_used_folders = [path for path in unpaired if folder_of(path) in paired_folders]
        if not self.label_of or len(in_used_folders) > len(self.label_of):
            missing = in_used_folders or unpaired
            refuse_unknown_image_format(map(stem_of, missing), self._candidates.root_files)
            raise missing_images_error(missing[0], len(missing), len(missing) + len(self.label_of))
        self._problems.add_names(MISSING_IMAGES, unpaired)

    def _divide(self, stated: dict[str, list[str]]) -> dict[str, list[str]]:
        """Returns the stated splits, and those that the folders of the other labelled images name."""
        root = self._candidates.root
        listed = {image for images in stated.values() for image in images}
        listed_folders = set(map(folder_of, listed))
        labelled_folders = set(map(folder_of, self.label_of))
        # An image that has labels in another format is not background.
        other_labels = {stem_of(path) for suffix in (".xml", ".json") for path in self._candidates.root_files[suffix]}

        def is_usable(image: str) -> bool:
            return image in self.label_of or (image not in self._left_out and stem_of(image) not in other_labels)

        splits = {}
        for split, images in stated.items():
            if any(image in self.label_of for image in images):
                splits[split] = images
            else:
                self._problems.add_names("Splits left out, because they have no label files", [split])
        rest = [
            image
            for image in self._images
            if image not in listed
            and (
                image in self.label_of
                or (folder_of(image) in labelled_folders and folder_of(image) not in listed_folders)
            )
        ]
        for split, images in splits_by_folder(root, rest, bool(splits)).items():
            name = OTHER_SPLIT if split in stated else split
            splits[name] = splits.get(name, []) + images
        unusable = [image for images in splits.values() for image in images if not is_usable(image)]
        self._problems.add_names(
            "Images left out, because their labels are another image's or in another format", unusable
        )
        return {split: list(filter(is_usable, images)) for split, images in splits.items()}


def usual_label_folders(image_folder: str) -> Iterator[str]:
    """Yields the `labels` folder that mirrors a folder of images, if it is below `images`, and then that folder."""
    if match := _LAST_IMAGES_FOLDER.match(image_folder):
        yield f"{match[1]}labels{image_folder[match.end() :]}"
    yield image_folder


def _is_image_list(path: str) -> bool:
    return any(Path(line.strip("\"'")).suffix.lower() in IMAGE_SUFFIXES for line in read_lines(path)[:3])
