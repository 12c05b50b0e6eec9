"""The MovieLens example, on made-up files."""

import re

import numpy as np
import pytest
from made_up import made_up_ratings
from support import graphs_compiled
from without_inductor import EVERY_ENTRY

from scripts import import_script, run_script

example = import_script("examples/movielens/train.py")
read_ratings, RatingsError, Visits = (example[name] for name in ("read_ratings", "RatingsError", "Visits"))

RATINGS = [[7, 12, 4.0, 900000001], [3, 5, 2.5, 900000002]]
CSV = "userId,movieId,rating,timestamp\n7,12,4.0,900000001\n3,5,2.5,900000002\n"
TABS = b"7\t12\t4\t900000001\n3\t5\t2.5\t900000002\n"
LAYOUTS = {
    "u.data": TABS,
    "ratings.dat": b"7::12::4::900000001\n3::5::2.5::900000002",
    "ratings.csv": CSV.encode(),
    "a.inter": b"user_id:token\titem_id:token\trating:float\ttimestamp:float\n" + TABS,
    "windows": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CSV.replace(",", "\t").encode("utf-16"),
    "decimal commas": CSV.replace(",", ";").replace(".", ",").encode(),
    "title and blanks": ("My ratings\n\n" + CSV.replace("\n", ",\n") + ",,,\n \n").encode(),
    "spaces": b"\n7  12 4 900000001\n 3 5 2.5 900000002\n",
    "other columns": b',Timestamp,"Title",Movie ID,Rating,User ID\n0,900000001,"A, B",12,4,7\n1,900000002,C,5,2.5,3\n',
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_ratings(layout, tmp_path):
    (tmp_path / layout).write_bytes(LAYOUTS[layout])
    assert read_ratings(tmp_path if "." in layout else tmp_path / layout).to_numpy().tolist() == RATINGS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV + "\n1,x,3,9\n", "line 5: the movie is 'x'"),
        (CSV + "1,2,3\n", "line 4: the time is missing"),
        (CSV + "1,2,3,9,5\n", "line 4: there are more than 4 fields"),
        (CSV + "\n1,2,3,9,5,6\n", "line 5: there are more than 4 fields"),
        (CSV + '\n1,2,"3,9\n1,2,3,9\n', "line 5: a quotation mark"),
        (CSV + "1,2,nan,9\n", "line 4: the rating is 'nan'"),
        (CSV + "1,2,3,x\n1.5,2,3,9\n", "line 4: the time"),
        (CSV + CSV, "line 4: the user is 'userId'"),
        ("1::2::9::9\n", "line 1: the rating is '9'"),
        ("1::2::3::9::1::1\n1::2::3::9\n", "line 1: there are more"),
        ("x\t2\t3\t9\n1\t2\t3\t9\n", "line 1: the user is 'x'"),
        ("1\t2\t3\t9\n-1\t2\t3\t9\n", "line 2: the user is '-1'"),
        ("userId,movieId,tag,timestamp\n", "line 1: the header must name one rating"),
        ("userId,movieId,rating,timestamp", "no ratings"),
        ("", "no ratings"),
        ("PK\x03\x04", "unpack"),
    ],
)
def test_a_malformed_file_is_refused_with_its_line(text, message, tmp_path):
    (tmp_path / "ratings").write_text(text)
    with pytest.raises(RatingsError, match=re.escape(message)):
        read_ratings(tmp_path / "ratings")


def test_every_rating_is_used_once_and_no_history_gives_a_label_away():
    ratings = made_up_ratings(users=6)
    visits = Visits(ratings)
    times = {(user - 10, movie // 3): time for user, movie, _, time in ratings.to_numpy().tolist()}
    assert visits.movies.max() == 39
    rated, remembered = {False: [], True: []}, set()
    for held_out in rated:
        for features, liked in visits.batches(4, held_out):
            users, good, bad, movies = (features[key].to_dense() for key in features.keys())  # noqa: SIM118
            for visit, movie, label in zip(features.inverse_indices()[1][0].tolist(), movies, liked.tolist()):
                user, movie = int(users[visit]), int(movie)
                history = {(user, earlier) for earlier in good[visit].tolist() + bad[visit].tolist()}
                assert label == (user + movie) % 2 and all(times[each] < times[user, movie] for each in history)
                rated[held_out].append((user, movie))
                remembered |= history
    assert sorted(rated[False] + rated[True]) == sorted(times)
    assert rated[True] and remembered == set(rated[False])


def test_auc_counts_a_tie_as_half():
    assert example["auc"](np.array([0.1, 0.5, 0.5, 0.9]), np.array([False, True, False, True])) == 3.5 / 4


@pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")
@pytest.mark.parametrize(("options", "graphs"), [((), 1), (("--sharded", "--pipeline"), 3)], ids=["step", "sharded"])
def test_eager_and_compiled_learn_the_same(options, graphs, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    made_up_ratings().to_csv(tmp_path / "u.data", sep="\t", header=False, index=False)
    run_script("examples/movielens/train.py", tmp_path, "--epochs", 5, "--visits", 16, *options)
    popularity, eager, compiled = map(float, re.findall(r"AUC ([\d.]*\d)", capsys.readouterr().out))
    assert popularity < 0.6 and eager > 0.9 and compiled == pytest.approx(eager, abs=0.005)
    assert graphs_compiled() == graphs


@pytest.mark.parametrize(("name", "message"), [("absent", "No such file"), ("ratings.csv", "too few"), ("", "holds 2")])
def test_the_script_stops_with_a_message(name, message, tmp_path):
    (tmp_path / "ratings.csv").write_text(CSV)
    (tmp_path / "u.data").touch()
    with pytest.raises(SystemExit, match=message):
        run_script("examples/movielens/train.py", tmp_path / name)


@pytest.mark.skipif(not EVERY_ENTRY, reason="slow; set COMPILEPATH_TEST_ALL=1")
@pytest.mark.usefixtures("without_inductor")
@pytest.mark.filterwarnings("error::compilepath.SlowPathWarning")
def test_every_precision_learns(tmp_path, capsys):
    made_up_ratings().to_csv(tmp_path / "u.data", sep="\t", header=False, index=False)
    run_script("examples/movielens/precision.py", tmp_path, "--epochs", 10)
    float32, *others = map(float, re.findall(r"AUC ([\d.]*\d)", capsys.readouterr().out))
    assert float32 > 0.9 and others == pytest.approx([float32] * 3, abs=0.02)
