"""No scored image has a relative among the training images."""

import shutil
from itertools import islice

import av
import cv2
import numpy as np
import pytest

from ssd_lightning import UserError
from ssd_lightning.data import Catalog
from tests.helpers import voc_object

SIDE = 96


def scene(seed):
    """A smooth random background."""
    return cv2.resize(np.random.default_rng(seed).integers(0, 200, (12, 12, 3), dtype=np.uint8), (SIDE, SIDE))


def save(path, background, corner=(30, 30), side=20, scale=1, quality=95):
    """Writes a photo of one white square, and its labels."""
    (x, y), image = corner, background.copy()
    image[y : y + side, x : x + side] = 255
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(f"{path}.jpg", cv2.resize(image, None, fx=scale, fy=scale), [cv2.IMWRITE_JPEG_QUALITY, quality])
    box = x * scale + 1, y * scale + 1, (x + side) * scale, (y + side) * scale
    path.with_name(f"{path.name}.xml").write_text(f"<annotation>{voc_object(box)}</annotation>")


def photos(folder, numbers, **options):
    for number in numbers:
        save(folder / f"{number}_photo", scene(number), **options)
    return folder


def subjects(catalog, split):
    """The part of each image's name before the underscore."""
    return {record.id.partition("_")[0] for record in catalog.split(split)}


def note(catalog, words):
    [found] = [text for text in catalog.notes() if words in text]
    return found


def test_roboflows_copies_in_another_split_are_not_trained_on(tmp_path):
    for number in range(10):
        save(tmp_path / "train" / f"{number}_jpg.rf.a", scene(number))
    save(tmp_path / "valid" / "0_jpg.rf.b", scene(0)[::-1], (5, 5))
    save(tmp_path / "test" / "1_jpg.rf.b", scene(1)[::-1], (5, 5))
    found = Catalog(tmp_path)
    assert subjects(found, "train") == set("23456789")
    assert "2 (0_jpg.rf.a.xml, 1_jpg.rf.a.xml)" in note(found, "left out of training")


def test_folds_cover_the_training_and_validation_images_once_and_keep_copies_together(tmp_path):
    for number in range(12):
        save(tmp_path / "train" / f"{number}_jpg.rf.a", scene(number))
        save(tmp_path / ("valid" if number % 2 else "train") / f"{number}_jpg.rf.b", scene(number)[::-1], (5, 5))
    photos(tmp_path / "test", [20, 21])
    folds = [Catalog(tmp_path, folds=4, fold=fold) for fold in range(4)]
    assert [(len(fold.split("train")), len(fold.split("val"))) for fold in folds] == [(18, 6)] * 4
    assert sorted(int(name) for fold in folds for name in subjects(fold, "val")) == list(range(12))
    assert not any(subjects(fold, "train") & subjects(fold, "val") for fold in folds)
    with pytest.raises(UserError, match="more than the 12 groups"):
        Catalog(tmp_path, folds=13, fold=0).split("val")


def test_roboflows_copies_in_joined_splits_are_held_out_together(tmp_path):
    for number in range(10):
        save(tmp_path / "train" / f"{number}_jpg.rf.a", scene(number))
        save(tmp_path / "valid" / f"{number}_jpg.rf.b", scene(number)[::-1], (5, 5))
    found = Catalog(tmp_path, train=["train", "valid"], val=None)
    assert (len(found.split("val")), len(subjects(found, "val")), len(subjects(found, "train"))) == (4, 2, 8)


def test_resized_and_recompressed_copies_are_held_out_together(tmp_path):
    photos(tmp_path / "a", range(20))
    photos(tmp_path / "b", range(20), scale=3, quality=40)
    for file in list((tmp_path / "b").iterdir()):  # so that the names do not follow each other
        file.rename(file.with_name(f"0{19 - int(file.name.partition('_')[0])}{file.name}"))
    found = Catalog(tmp_path)
    originals = [{int(name) for name in subjects(found, split) if len(name) < 3} for split in ("train", "val")]
    copies = {record.id for record in found.split("val") if record.image.parent.name == "b"}
    assert [len(each) for each in originals] == [16, 4]
    assert copies == {f"0{19 - number}{number}_photo" for number in originals[1]}


def test_a_near_duplicate_of_the_users_own_validation_image_is_not_trained_on(tmp_path):
    photos(tmp_path / "train", range(5))
    save(tmp_path / "val" / "other", scene(3), scale=2, quality=40)
    found = Catalog(tmp_path)
    assert subjects(found, "train") == set("0124")
    assert "1 (3_photo.xml)" in note(found, "nearly duplicate")


def clip(folder, name, seed, frames):
    """The square moves by a pixel in each frame."""
    for frame in frames:
        save(folder / f"{name}_{frame}", scene(seed), (frame, 30))


def test_neighbouring_frames_are_held_out_together(tmp_path):
    for number in range(5):
        clip(tmp_path, number, number, range(12))
    found = Catalog(tmp_path)
    assert (len(found.split("val")), len(subjects(found, "val")), len(found.split("train"))) == (12, 1, 48)


def test_of_one_long_video_a_stretch_is_held_out_and_its_neighbours_are_not_trained_on(tmp_path):
    clip(tmp_path, "frame", 0, range(70))
    found = Catalog(tmp_path)
    train, val = (np.array([record.boxes[0, 0] for record in found.split(split)]) for split in ("train", "val"))
    assert len(val) == 14
    assert len(train) >= 40
    assert abs(train[:, None] - val).min() > 2


def test_of_the_users_groups_that_border_on_a_held_out_one_only_the_near_duplicates_are_left_out(tmp_path):
    for part in range(5):
        clip(tmp_path, part, 0, range(14 * part, 14 * part + 14))
    found = Catalog(tmp_path, group_by=r"^\d")
    assert (len(found.split("val")), len(subjects(found, "val")), len(subjects(found, "train"))) == (14, 1, 4)
    assert len(found.split("train")) < 56


def test_splits_that_were_drawn_frame_by_frame_are_kept_and_the_remedy_divides_them_anew(tmp_path):
    for number in range(5):
        clip(tmp_path / "train", number, number, range(0, 12, 2))
        clip(tmp_path / "valid", number, number, range(1, 12, 2))
    found = Catalog(tmp_path)
    assert len(found.split("train")) == 30
    assert "data.val=null" in note(found, "inflates scores")
    anew = Catalog(tmp_path, train=["train", "valid"], val=None, test=None)
    assert not subjects(anew, "train") & subjects(anew, "val")


def test_a_fixed_cameras_distinct_photos_stay_apart(tmp_path):
    for number in range(50):
        save(tmp_path / f"{number}_photo", scene(0), (number % 8 * 11, number // 8 * 11), side=3)
    found = Catalog(tmp_path)
    assert (len(found.split("train")), len(found.split("val"))) == (40, 10)


def test_the_choice_of_classes_does_not_move_the_held_out_images(tmp_path):
    for number in range(5):
        clip(tmp_path, number, number, range(4))
    (tmp_path / "0_0.xml").write_text(f"<annotation>{voc_object((1, 1, 9, 9), 'dog')}</annotation>")
    assert Catalog(tmp_path).held_out() == Catalog(tmp_path, keep=["dog"]).held_out()


def test_real_near_duplicates_are_found_and_one_microscopes_other_photos_are_kept(real):
    """BCCD's 00037 and 00038 show the same cells, in and out of focus."""
    found = Catalog(real / "bccd")
    assert [len(records) for records in found.used().values()] == [204, 87, 72]
    assert "BloodImage_00038" in note(found, "nearly duplicate")


def test_a_person_who_stands_still_in_a_real_video_is_on_one_side(real, tmp_path):
    """Four people stand at the same table in turn."""
    firsts = {"a": 100, "b": 300, "c": 600, "d": 800}
    with av.open(real / "video/people.mp4") as video:
        for number, frame in enumerate(islice(video.decode(video=0), 840)):
            for person in (name for name, first in firsts.items() if number in range(first, first + 40, 4)):
                cv2.imwrite(str(tmp_path / f"{person}_{number}.jpg"), frame.to_ndarray(format="bgr24"))
                labels = f"<annotation>{voc_object((390, 5, 540, 390))}</annotation>"
                (tmp_path / f"{person}_{number}.xml").write_text(labels)
    found = Catalog(tmp_path)
    assert (len(subjects(found, "val")), len(subjects(found, "train")), len(found.split("train"))) == (1, 3, 30)


@pytest.mark.parametrize("group_by", ["folder", r"^(\d+)_", r"^\d+"])
def test_the_users_groups_are_held_out_whole(tmp_path, group_by):
    for number in range(20):
        save(tmp_path / str(number // 4) / f"{number // 4}_{number}", scene(number))
    found = Catalog(tmp_path, group_by=group_by)
    assert (len(found.split("val")), len(subjects(found, "val")), len(subjects(found, "train"))) == (4, 1, 4)


def test_a_patient_of_the_users_own_validation_split_is_not_trained_on(ssd, tmp_path):
    for number, name in enumerate(["train/p1_a", "train/p2_a", "train/p2_b", "train/other", "val/p2_c"]):
        save(tmp_path / "set" / name, scene(number))
    said = ssd("data", "data.root=set", r"data.group_by='^(p\d+)_'").out
    assert "2 train, 1 val" in said
    assert "does not match: 1 (other.xml)" in said


@pytest.mark.parametrize(
    ("group_by", "message"), [("(", "regular expression"), ("folders", "matches no image"), ("folder", "one group")]
)
def test_a_grouping_that_cannot_work_is_refused(tmp_path, group_by, message):
    with pytest.raises(UserError, match=message):
        Catalog(photos(tmp_path, range(5)), group_by=group_by).split("train")


def test_no_image_that_a_checkpoint_or_its_ancestor_trained_on_is_held_out(tmp_path):
    ancestor = Catalog(photos(tmp_path / "all/train", range(20)), holdout=0.05)
    parent = Catalog(photos(tmp_path / "other", range(100, 105)), trained_on=ancestor.trained_on())
    photos(tmp_path / "all/train", range(20, 30))
    for number in range(20):
        save(tmp_path / "all/train" / f"{number}_copy", scene(number), quality=40)
    child = Catalog(tmp_path / "all", trained_on=parent.trained_on(), held_out=parent.held_out())
    assert len(child.split("val")) >= 10
    assert not subjects(child, "val") & subjects(ancestor, "train")


def test_training_images_are_recognised_after_the_whole_set_was_resized(tmp_path):
    before = Catalog(photos(tmp_path / "before", range(20)))
    photos(tmp_path / "after", range(20), scale=2, quality=50)
    after = Catalog(tmp_path / "after", seed=1, trained_on=before.trained_on(), held_out=before.held_out())
    assert subjects(after, "val") == subjects(before, "val")


def test_other_photos_under_the_same_names_are_not_taken_for_training_images(tmp_path):
    before = Catalog(photos(tmp_path / "before", range(20)))
    for number in range(20):
        save(tmp_path / "after" / f"{number}_photo", scene(0), (number, 60))
    after = Catalog(tmp_path / "after", trained_on=before.trained_on())
    assert after.held_out() == Catalog(tmp_path / "after").held_out()


def test_trained_images_in_the_users_own_splits_are_counted(tmp_path):
    before = Catalog(photos(tmp_path / "old", range(5)))
    photos(tmp_path / "new/train", range(10, 15))
    photos(tmp_path / "new/val", range(6))
    photos(tmp_path / "new/test", [20])
    found = Catalog(tmp_path / "new", trained_on=before.trained_on())
    found.used()
    assert "was trained on 4 of the 6 val images" in note(found, "The checkpoint")


def test_with_every_image_trained_on_none_is_held_out(tmp_path):
    photos(tmp_path / "train", range(5))
    photos(tmp_path / "val", [5])
    with pytest.raises(UserError, match=r"name a validation split with data\.val"):
        Catalog(tmp_path, val=None, trained_on=Catalog(tmp_path).trained_on()).split("val")


def test_a_checkpoint_that_records_only_its_held_out_images_may_have_trained_on_any_other(tmp_path):
    old = Catalog(photos(tmp_path, range(20)))
    held_out, (leaky, *clean) = old.held_out(), sorted(subjects(old, "val"))
    photos(tmp_path, range(20, 40))
    save(tmp_path / f"{leaky}_copy", scene(int(leaky)), quality=40)
    found = Catalog(tmp_path, held_out=held_out)
    assert subjects(found, "val") == set(clean)


def test_the_held_out_images_do_not_depend_on_the_roots_name(tmp_path):
    for number in range(5):
        clip(tmp_path / "a" / str(number), number, number, range(4))
    shutil.copytree(tmp_path / "a", tmp_path / "renamed 2")
    assert len({Catalog(tmp_path / root).fingerprint("train", "val") for root in ("a", "renamed 2")}) == 1
