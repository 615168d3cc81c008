"""A table of images means the same however a spreadsheet saved it, or else is refused."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_io.base.errors import Faults, UserError
from data_io.discover import discover
from data_io.formats.image_lists import lists
from data_io.formats.image_lists.table import read_table
from data_io.formats.tree import Tree
from data_io.hints import Hints
from data_io.sources.tfrecord.schemas import RecordFields
from tests.samples import opened, write, write_images

CLEAN = "path,label,split\nimg/a.jpg,café,train\nimg/b.jpg,dog,val\nimg/c.jpg,dog,train\n"
MEANING = [
    ("img/a.jpg", "café", "train"),
    ("img/b.jpg", "dog", "validation"),
    ("img/c.jpg", "dog", "train"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("table"), "img/a.jpg", "img/b.jpg", "img/c.jpg")


def read(folder, content, **hints):
    table = read_table(str(write(folder / "labels.csv", content)))
    return lists.read(Tree(str(folder), Hints(**hints)), [table], Faults())


def meaning(listing):
    return [(item.name, item.label, item.split) for item in listing.items]


CHANGES = [
    lambda text: text.replace("path,label,split", " File Name , Label,SPLIT "),
    lambda text: text.replace("img/", "img\\"),
    lambda text: text.replace("img/", "C:\\Users\\me\\img\\"),
    lambda text: text.replace("img/", "").replace(".jpg", ""),
    lambda text: text.replace("dog", '"dog"'),
    lambda text: text.replace("é", "e\u0301"),
    lambda text: text.replace("\n", ",,\n"),
    lambda text: text.replace("\n", "\n,,\n\n"),
    lambda text: "My labels\nFile,labels.csv\n\n" + text,
    lambda text: text.rstrip("\n"),
]


@settings(max_examples=300)
@given(
    st.sets(st.integers(0, len(CHANGES) - 1)),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_every_resaving_means_the_same(folder, changes, delimiter, newline, encoding):
    text = CLEAN
    for change in sorted(changes):
        text = CHANGES[change](text)
    content = text.replace(",", delimiter).replace("\n", newline).encode(encoding)
    assert meaning(read(folder, content)) == MEANING


WORDS = st.sampled_from(
    [*CLEAN.replace("\n", ",").split(","), *',;\t\n"\0', "1", "-1", "1.5", "xmin", "²"]
)


@settings(max_examples=400)
@given(
    st.one_of(
        st.binary(max_size=60),
        st.lists(WORDS, max_size=25).map("".join),
        st.lists(WORDS, max_size=12).map(lambda words: CLEAN[:17] + "".join(words)),
    )
)
def test_anything_ends_in_data_or_an_error_that_names_the_file(folder, content):
    try:
        listing = read(folder, content)
    except UserError as error:
        assert "labels.csv" in str(error)
    else:
        assert all(
            (folder / item.name).exists() and item.label in listing.classes
            for item in listing.items
        )


def test_whole_numbers_are_class_indexes(folder):
    listing = read(folder, "id;diagnosis\na;10\nb;2,0\nc;2.000000000000000000e+00\n")
    assert [item.label for item in listing.items] == ["10", "2", "2"]
    assert listing.classes == [str(n) for n in range(11)]


def test_a_stray_word_among_class_indexes_is_refused(folder):
    with pytest.raises(UserError, match="line 4: the label 'about 1'"):
        read(folder, "id,label\na,0\nb,1\nc,about 1\n")


@pytest.mark.parametrize(
    "content",
    [
        "img/a.jpg,big cat\n",
        "img/a.jpg big cat\n",
        'path,label,note\na,big cat,"blurred, at dusk, again\nsee the log"\n',
        'path,label,note\na,big cat,"blurred\nat dusk, again, see the log"\n',
        "path,label,note\na,big cat\n",
        '"path" "label"\n' + "".join(f'"{n}" "img/a.jpg" "big cat"\n' for n in range(3)),
    ],
    ids=["no header", "Caffe", "line break", "line break before commas", "short row", "R"],
)
def test_other_forms_of_a_list_are_read(folder, content):
    assert meaning(read(folder, content)) == [("img/a.jpg", "big cat", "train")]


def test_na_is_a_class_once_the_user_says_so(folder):
    content = "path,Home land\na,NA\nb,ZA\nc,BW\n"
    with pytest.raises(UserError, match=r"line 2: .*pass --missing='Home land:'"):
        read(folder, content)
    assert read(folder, content, missing_values={"Home land": [""]}).classes == ["BW", "NA", "ZA"]


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("label,", "ant,", "bee,"),
        ("xmin,ymin,xmax,ymax,label,", "1,1,5,5,ant,", "1,1,5,5,bee,"),
        ("", "", ""),
    ],
    ids=["classes", "boxes", "class folders"],
)
def test_every_column_is_used_or_named(tmp_path, capsys, header, first, second):
    folders = ("ant", "bee") if not header else ("img", "img")
    names = [f"{folders[0]}/a.jpg", f"{folders[1]}/b.jpg"]
    write_images(tmp_path, *names)
    rows = f"path,{header}Patient,note\n{names[0]},{first}7,\n{names[1]},{second}8,dark\n"
    write(tmp_path / "t.csv", rows)
    listing = discover(tmp_path, RecordFields(), Faults())
    assert listing.unused_columns == {
        "Patient": {names[0]: "7", names[1]: "8"},
        "note": {names[1]: "dark"},
    }
    assert "Not used: the columns Patient, note." in capsys.readouterr().err


def test_a_list_of_a_split_may_have_comments(tmp_path):
    write_images(tmp_path, "ant/a.png", "bee/b.png", "bee/c.png")
    write(
        tmp_path / "train.txt", "# first batch\nant/a.png\n# c.png is left for later\nbee/b.png\n"
    )
    write(tmp_path / "val.txt", "bee/c.png\n")
    assert {name: len(x) for name, x in opened(tmp_path).items()} == {"train": 2, "validation": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\na,cat\nb,Cat\n", "look like the same word"),
        ("path,label\na,cat\nb,cat.\n", "look like the same word"),
        ("path,label\na,1\nb,#DIV/0!\n", "line 3: its label is missing"),
        ("path;label;xmin;ymin;xmax;ymax\na;x;1.200;2,5;1.491;9\n", "'1.200' could have a"),
        ("path,label\na,cat\na,dog\n", "line 3.*another label"),
        ("path,label\na,cat\nb,\n", "line 3: its label is missing"),
        ("path,label\na,1\nb,-1\n", "line 3: the label -1 is out of range"),
        ("path,label\na,1\nb,1.000\n", "could be 1 or 1000"),
        ("path,label\na,cat\nz,dog\n", "line 3: the image 'z'"),
        ("path,label,class\na,cat,1\n", "'label' and 'class' mean the same"),
        ("path,age,site\na,1,2\n", "Name it 'label'"),
        ("path,label\na,cat, big\n", "line 2 has 3 values"),
        ("path,boxes\na,cat 1 1 5 5\n", "line 2: .* seems to hold boxes"),
        ('path,bbox,species\na,"[1, 1, 5, 5]",cat\n', "species.*Name it 'label'"),
        ('path,label\na.jpg,"\nb.jpg,"\n', "line 2.*quote"),
        ("path,label,split\na,cat,holdout\n", "its split is 'holdout'"),
        ('path,label\na,"cat\nb,dog\n', "line 2.*quote"),
    ],
)
def test_an_ambiguity_is_named_and_not_guessed(folder, content, message):
    with pytest.raises(UserError, match=message):
        read(folder, content)


@pytest.mark.parametrize("flag", ["iscrowd", "difficult"])
def test_a_flag_in_the_first_column_is_not_taken_for_the_label(folder, flag):
    rows = [
        f"{flag},path,xmin,ymin,xmax,ymax,kind",
        "0,img/a.jpg,1,1,5,5,cat",
        "0,img/b.jpg,1,1,5,5,dog",
    ]
    assert list(read(folder, "\n".join(rows)).classes) == ["cat", "dog"]


def listed(root, **hints):
    return discover(root, RecordFields(), Faults(), Hints(**hints))


@pytest.mark.parametrize("header", ["id,photo,label", "ID,Bild,Klasse"])
def test_names_of_files_beat_the_numbers_of_rows(tmp_path, header):
    write_images(tmp_path, "img/1.jpg", "img/2.jpg")
    table = write(tmp_path / "labels.csv", f"{header}\n1,2.jpg,cat\n2,1.jpg,dog\n")
    expected = [("img/1.jpg", "dog", "train"), ("img/2.jpg", "cat", "train")]
    assert sorted(meaning(listed(tmp_path))) == sorted(meaning(listed(table))) == expected


@pytest.mark.parametrize("cells", ["1.jpg,2.jpg", "1,2.jpg"])
def test_columns_that_name_different_images_are_asked_about(tmp_path, cells):
    write_images(tmp_path, "img/1.jpg", "img/2.jpg")
    write(tmp_path / "labels.csv", f"image,crop,label\n{cells},cat\n")
    with pytest.raises(UserError, match=r"'image' and 'crop' name different.*--layout=table"):
        listed(tmp_path)
    assert meaning(listed(tmp_path, layout="table")) == [("img/1.jpg", "cat", "train")]
    write(tmp_path / "labels.csv", "image,crop,label\n1.jpg,img/1.jpg,cat\n")
    assert meaning(listed(tmp_path)) == [("img/1.jpg", "cat", "train")]


def test_a_list_without_a_header_may_have_spaces_in_its_paths(tmp_path):
    write_images(tmp_path, "images/my pic 1.jpg", "images/my pic 2.jpg")
    write(tmp_path / "train.txt", "images/my pic 1.jpg 1\nimages/my pic 2.jpg 0\n")
    assert [item.label for item in listed(tmp_path).items] == ["1", "0"]


@pytest.mark.parametrize(("column", "layout"), [("patient_id", None), ("site", "folders")])
def test_class_folders_take_groups_from_a_table(tmp_path, column, layout):
    write_images(tmp_path, "cat/1.jpg", "cat/2.jpg", "dog/3.jpg")
    write(tmp_path / "metadata.csv", f"filename,{column}\n1.jpg,p\n2.jpg,q\n3.jpg,q\n")
    listing = listed(tmp_path, layout=layout)
    assert listing.classes == ["cat", "dog"]
    assert list(listing.unused_columns[column].values()) == ["p", "q", "q"]
    assert [item.group for item in listed(tmp_path, group=column).items] == ["p", "q", "q"]
    write_images(tmp_path, "dog/4.jpg")
    with pytest.raises(UserError, match=f"gives dog/4.jpg no {column}"):
        listed(tmp_path, group=column)


def test_names_of_mask_files_are_no_classes(folder):
    with pytest.raises(UserError, match=r"'masks/a\.png' names an image file"):
        read(folder, "img/a.jpg,masks/a.png\nimg/b.jpg,masks/b.png\n")
