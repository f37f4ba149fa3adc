import csv
import json
from collections import Counter

import numpy as np
import pytest

from tests.support import (
    SHARED_DIRECTORY,
    create_box_mask,
    create_test_image,
    requires_shared_data,
    save_test_image,
)
from tfedge.data.layouts import read_index
from tfedge.data.layouts.loading import load_entries, load_entry
from tfedge.data.splits import split_index
from tfedge.errors import DataError

BOX = [16, 8, 56, 40]
VOC = """<annotation><filename>old name.jpg</filename><size><width>128</width><height>96</height>
</size>{}</annotation>"""
VOC_BOX = """<object><name>tamper</name><bndbox><xmin>16</xmin><ymin>8</ymin><xmax>56</xmax>
<ymax>40</ymax></bndbox></object>"""


def create_coco_json(**annotation):
    images = [
        {"id": image_id, "file_name": f"{name}.jpg", "width": 128, "height": 96}
        for image_id, name in enumerate("ab")
    ]
    return json.dumps(
        {"images": images, "annotations": [{"image_id": 0, "bbox": [16, 8, 40, 32], **annotation}]}
    )


def write_files(root, files):
    """Write text files, and for True a mask, for False an empty mask, and for None an image."""
    for name, content in files.items():
        if isinstance(content, str):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(content, "utf-8", newline="")
        else:
            image = create_test_image(seed=list(name.encode()))
            save_test_image(
                root / name, image if content is None else create_box_mask(BOX) & content
            )
    return root


IMAGES = {"images/a.jpg": None, "images/b.jpg": None}
IMAGES_AND_MASK = {**IMAGES, "masks/a.png": True}
EXCEL_CSV = "\ufeffExport;;\r\n;;\r\nImage;MASK ;Label\r\n"
EXCEL_CSV += "Images\\A.JPG;masks\\a.png;Yes\r\n;;\r\nimages\\b.jpg;;FALSE\r\n"
LAYOUTS = [
    ("masks", "mask", {**IMAGES, "masks/a_mask.png": True, "masks/b.png": False}),
    (
        "labelled",
        "label",
        {"Tampered/a.jpg": None, "untouched/x/b.jpg": None, "notes.txt": "v 1 2 3 4"},
    ),
    ("imd2020", "mask", {"1a/1a_orig.jpg": None, "1a/c_0.jpg": None, "1a/c_0_mask.png": True}),
    (
        "coverage",
        "mask",
        {
            "image/1.tif": None,
            "image/1t.tif": None,
            "mask/1forged.tif": True,
            "mask/1copy.tif": False,
        },
    ),
    (
        "benco",
        "mask",
        {
            **IMAGES_AND_MASK,
            "x.json": '[["/old/images/a.jpg", "/old/masks/a.png"], ["images/b.jpg", "Negative"]]',
        },
    ),
    ("coco", "boxes", {**IMAGES, "annotations/x.json": create_coco_json()}),
    (
        "coco",
        "mask",
        {
            **IMAGES,
            "x.json": create_coco_json(
                segmentation=[[16.5, 8.5, 55.5, 8.5, 55.5, 39.5, 16.5, 39.5]]
            ),
        },
    ),
    (
        "voc",
        "boxes",
        {**IMAGES, "Annotations/a.xml": VOC.format(VOC_BOX), "images/b.xml": VOC.format("")},
    ),
    (
        "rgbn",
        "boxes",
        {**IMAGES, "list.txt": "a 16 8 56 40 tamper\r\n\r\nb.jpg 0 0 128 96 authentic\n"},
    ),
    (
        "rgbn",
        "boxes",
        {**IMAGES, "list.txt": "a.jpg\t16.0 8 56 40\nb\n", "train.txt": "a 16 8 56 40"},
    ),
    (
        "csv",
        "mask",
        {**IMAGES_AND_MASK, "m.csv": "image,mask\nimages/a.jpg,masks/a.png\nimages/b.jpg,\n"},
    ),
    ("csv", "mask", {**IMAGES_AND_MASK, "m.csv": EXCEL_CSV}),
    *(
        ("csv", "boxes", {**IMAGES, "m.csv": f"image,mask,{columns}\na.jpg,,{cells}\nb.jpg\n"})
        for columns, cells in (
            ("x,y,w,h", "16,8,40,32"),
            ("Left,Top,Width,Height", "16,8,40,32"),
            ("width,height,x,y,w,h", "128,96,16,8,40,32"),
            ("x0,y0,x1,y1", "16,8,56,40"),
            ("x1,y1,x2,y2,width,height", "16,8,56,40,128,96"),
        )
    ),
    (
        "csv",
        "boxes",
        {**IMAGES, "m.csv": "file;xmin;ymin;xmax;ymax\na.jpg;16,0;8;56;40\nb.jpg;;;;\n"},
    ),
]


@pytest.mark.parametrize(("layout", "annotation", "files"), LAYOUTS)
def test_layout_is_detected_and_read(tmp_path, layout, annotation, files):
    index = read_index(write_files(tmp_path, files))
    examples = (example for _, example in load_entries(index.entries))
    authentic, forged = sorted(examples, key=lambda example: example.tampered)
    assert (index.layout, index.notes) == (layout, [])
    assert (authentic.tampered, forged.tampered, forged.annotation) == (False, True, annotation)
    if annotation != "label":
        np.testing.assert_allclose(forged.boxes, [BOX])


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"images/c.jpg": None}, "it has no mask"),
        ({"masks/c.png": True}, "belongs to no image"),
        ({"images/b.png": None}, "another image's mask"),
        ({"masks/b.tif": True}, "could be its mask"),
        ({"m.csv": "image,label\na.jpg,1\nother/b.jpg,1\n"}, "other/b.jpg does not exist"),
        ({"m.csv": "image,label\na.jpg,1\nb.jpg,maybe\n"}, "not 'maybe'"),
        ({"m.csv": "image,label\na.jpg,1\nb.jpg,\n"}, "no label, mask or box"),
        ({"m.csv": "image,mask,bbox\na.jpg,,\nb.jpg,,1 1 9 9\n"}, "`bbox` column is not supported"),
        ({"m.csv": "image,label\na.jpg,1\nb.jpg,1\nb.jpg,0\n"}, "conflicting labels"),
        ({"m.csv": "image,label\na.jpg,1\nb.jpg,1\n", "more/b.jpg": None}, "is ambiguous"),
        (
            {"m.csv": "image;xmin;ymin;xmax;ymax\na.jpg;1;1;9;9\nb.jpg;1,500;2;9;9\n"},
            "4 numbers",
        ),
    ],
)
def test_ambiguous_entry_is_skipped_with_a_reason(tmp_path, files, reason):
    index = read_index(write_files(tmp_path, {**IMAGES_AND_MASK, "masks/b.png": True, **files}))
    assert reason in index.notes[0].reason
    assert "a" in {entry.image.stem for entry in index.entries}


def test_unusable_dataset_raises_with_a_reason(tmp_path):
    with pytest.raises(DataError, match="any known layout"):
        read_index(write_files(tmp_path, IMAGES))
    (tmp_path / "manifest.csv").write_text("image,label\ncafé.jpg,1\n", "cp1252")
    with pytest.raises(DataError, match="not UTF-8"):
        read_index(tmp_path)
    (tmp_path / "manifest.csv").write_text("a.jpg,1\n")
    with pytest.raises(DataError, match="no header row"):
        read_index(tmp_path)
    (tmp_path / "manifest.csv").write_text("image,label\n")
    with pytest.raises(DataError, match="no rows below its header"):
        read_index(tmp_path / "manifest.csv")


def test_inverted_masks_require_explicit_polarity(tmp_path):
    for number in range(4):
        save_test_image(tmp_path / f"images/{number}.png")
        save_test_image(tmp_path / f"masks/{number}.png", ~create_box_mask(BOX))
    with pytest.raises(DataError, match="--edit-colour"):
        read_index(tmp_path)
    for _, example in load_entries(read_index(tmp_path, polarity="black").entries):
        assert example.boxes.tolist() == [BOX]


def test_casia_pairs_by_rule_and_never_by_number_alone(tmp_path):
    pairs = {
        "Sp_D_NNN_A_nat0019_cha0039_0020": "Sp_D_NNN_A_cha0039_nat0019_0020",
        "Sp_S_NNN_R_arc0003_arc0004.0020": "Sp_S_NNN_R_arc0003_arc0003_0020",
        "Tp_D_CRN_M_N_pla00010_pla00020_10001": "Tp_D_CRN_S_N_pla00010_pla00020_10001",
    }
    files = {
        f"Modified Tp/Tp/Sp/{name}.jpg": None
        for name in [*pairs, "Sp_D_NNN_A_ani0001_ani0002_0020"]
    }
    files |= {
        f"Gt/{name}_gt.png": True for name in [*pairs.values(), "Sp_D_NNN_A_txt0001_txt0002_0020"]
    }
    index = read_index(write_files(tmp_path, files))
    assert {entry.image.stem: entry.mask.stem[:-3] for entry in index.entries} == pairs
    splits = split_index(index, "paper", 0)
    assert {
        name: [group[0].image.stem[:2] for group in groups] for name, groups in splits.items()
    } == {
        "train": ["Tp"],
        "test": ["Sp", "Sp"],
    }


@requires_shared_data
def test_casia1_gives_exactly_the_expected_pairs():
    root = (SHARED_DIRECTORY / "data/casia1").absolute()
    with open(SHARED_DIRECTORY / "data/casia1-expected-pairs.csv") as file:
        expected = {(root / row["image"], root / row["mask"]) for row in csv.DictReader(file)}
    expected |= {(path, None) for path in (root / "Au").iterdir()}
    assert {
        (entry.image, entry.mask) for entry, _ in load_entries(read_index(root).entries)
    } == expected


@requires_shared_data
@pytest.mark.parametrize(
    ("name", "tampered", "authentic"),
    [("casia2", 7, 2), ("columbia", 14, 3), ("coverage", 22, 5), ("nist16", 2, 0)],
)
def test_benchmarks_read_with_their_polarity(name, tampered, authentic):
    examples = [
        example for _, example in load_entries(read_index(SHARED_DIRECTORY / "data" / name).entries)
    ]
    assert Counter(example.tampered for example in examples) == Counter(
        {True: tampered, False: authentic}
    )
    assert 0 < np.mean([example.mask.mean() for example in examples if example.tampered]) < 0.35


@requires_shared_data
def test_coco_object_annotations_are_rejected():
    with pytest.raises(DataError, match="annotates objects, not tampered regions"):
        read_index(SHARED_DIRECTORY / "data/coco")


@requires_shared_data
@pytest.mark.parametrize(
    ("table", "sizes"),
    [
        ("nist16/reference/manipulation/NC2016-manipulation-ref.csv", [404, 160]),
        ("nist16-early-schema.csv", [401, 159]),  # It lists four forgeries fewer.
    ],
)
def test_nist16_splits_404_to_160_by_base_image(tmp_path, table, sizes):
    text = (SHARED_DIRECTORY / "data" / table).read_text()
    write_files(tmp_path, {"reference/manipulation/ref.csv": text})
    write_files(tmp_path, {line.split("|")[2]: "" for line in text.splitlines()[1:]})
    splits = split_index(read_index(tmp_path), "paper", 0)
    train, test = (
        [entry for group in splits[name] for entry in group] for name in ("train", "test")
    )
    assert [sum(entry.tampered for entry in entries) for entries in (train, test)] == sizes
    assert not {source for entry in train for source in entry.sources} & {
        source for entry in test for source in entry.sources
    }


@pytest.mark.parametrize(
    "label", ["mask\na.jpg,64,48,a.png", "xmin,ymin,xmax,ymax\na.jpg,64,48,1,1,9,9"]
)
def test_mismatched_annotated_size_is_skipped(tmp_path, label):
    [entry] = read_index(
        write_files(tmp_path, {**IMAGES_AND_MASK, "m.csv": f"image,width,height,{label}"})
    ).entries
    assert "it is 128x96, but annotated as 64x48" in load_entry(entry)[1][0].reason
