import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.conversion.settings import Settings
from pipelines.conversion.source import Rejected, Source
from pipelines.sources.formats import Format
from tests.support import convert, read_episodes

CLEAN = """episode,time,joint_1,joint_2,action_0,reward,done
0,0.0,0.5,-1.25,1,0,0
0,0.1,1.5,1200.75,2,0.5,1
1,0.0,2.5,3.125,3,0,0
1,0.1,3.5,4.5,4,0,0
"""
HEADER, *BODY = CLEAN.splitlines()
EXPECTED = {
    "0": ({"joint_1": [0.5, 1.5], "joint_2": [-1.25, 1200.75]}, [1, 2], [0, 0.5], True),
    "1": ({"joint_1": [2.5, 3.5], "joint_2": [3.125, 4.5]}, [3, 4], [0, 0], False),
}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def lines(*rows):
    return "\n".join(rows) + "\n"


def read(tmp_path, content, name="log.csv", **settings):
    if content is not None:
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    source = Source(str(tmp_path), Format.find("table_logs"), Settings(**settings))
    episodes = {}
    for entry in source.entries(name)[0]:
        steps = source.steps(name, entry.name, None)
        observation = {
            k.split("/")[1]: v.tolist() for k, v in steps.columns.items() if "observation" in k
        }
        action, reward = (steps.columns[key].ravel().tolist() for key in ("action", "reward"))
        episodes[entry.name] = (observation, action, reward, steps.terminated)
    return episodes


AS_SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "pipes": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", "   "),
    "decimal commas": GERMAN,
    "grouped thousands": GERMAN.replace("1200,75", "1.200,75"),
    "quoted decimal commas": lines(
        *('"' + row.replace(";", '","') + '"' for row in GERMAN.splitlines())
    ),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "windows-1252": ("Données du bras\n" + CLEAN).encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": lines("Arm log, bench 2", "", HEADER, *BODY),
    "padded title": lines("Arm log,,,,,,", "Exported,2024,,,,,", ",,,,,,", HEADER, *BODY),
    "separator hint": "sep=;\n" + GERMAN,
    "empty rows": lines("", HEADER, "", BODY[0], ",,,,,,", *BODY[1:], "  ", ""),
    "pandas index": lines("," + HEADER, *(f"{n},{row}" for n, row in enumerate(BODY))),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "an empty column": lines(HEADER + ",notes", *(row + "," for row in BODY)),
    "other case and spaces": lines(" Episode , Time,Joint 1, JOINT 2 ,Action 0,Reward,Done", *BODY),
    "no-break spaces": CLEAN.replace("joint_1", "Joint\u00a01").replace("1200", "1\u00a0200"),
    "other episode name": CLEAN.replace("episode", "Traj ID"),
    "words for flags": lines(
        HEADER, *(row[:-1] + ("TRUE" if row[-1] == "1" else "False") for row in BODY)
    ),
    "interleaved": lines(HEADER, BODY[0], BODY[2], BODY[1], BODY[3]),
    "joined files": lines(HEADER, *BODY[:2], HEADER, *BODY[2:]),
    "savetxt": "# " + CLEAN,
    "comments": lines("# rig 4", HEADER, BODY[0], "# paused", *BODY[1:]),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_files_as_people_save_them_equal_a_clean_one(tmp_path, form):
    assert read(tmp_path, AS_SAVED[form]) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines(*BODY), "no header"),
        (lines(HEADER, "n,s,rad,rad,N,-,-", *BODY), "Lines 1 and 2 could each be the header"),
        (lines(HEADER, *BODY, "1,0.2,3,5,4,5,5,0,0"), "Line 6 has 9 cells under a header of 7"),
        (CLEAN.replace("joint_2", "Joint 1"), "2 columns 'joint_1'"),
        (CLEAN.replace("3.125", "oops"), "'joint_2': Line 4 has 'oops'"),
        (CLEAN.replace("3.125", ""), "'joint_2': Line 4 is empty"),
        (CLEAN + "Total,0.2,8,1207,10,0.5,1\n", "Line 6 has 'Total'"),
        (lines(HEADER, *reversed(BODY)), "'time': It does not advance at line 3"),
        ("x;action\n1,234;1\n2,500;2\n", r"Line 2 has '1,234'.*options\.decimal"),
        ("x,y,action\n0,0,1\n#N/A,1,2\n3,3,4\n", "Line 3 has '#N/A'"),
        (
            "episode,x,action,done\n0,1,1,0\n0,1,1,1\n1,1,1,1\n0,1,1,0\n",
            "ends at line 3, and its number comes back",
        ),
        ("step,x,action\n0,1,1\n0,2,2\n", "does not advance at line 3"),
        (HEADER, "no rows"),
        (b"PK\x03\x04....", "workbook"),
    ],
)
def test_ambiguous_and_broken_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(Rejected, match=message):
        read(tmp_path, content)


def test_options_settle_what_is_ambiguous(tmp_path):
    content = "x;action\n1,234;1\n2,500;2\n"
    assert read(tmp_path, content, options={"decimal": ","})["0"][0] == {"x": [1.234, 2.5]}
    assert read(tmp_path, content, options={"decimal": "."})["0"][0] == {"x": [1234, 2500]}
    renamed = CLEAN.replace("episode", "take")
    assert read(tmp_path, renamed, options={"episode_column": "Take"}) == EXPECTED


def test_flags_end_episodes_where_no_column_names_them(tmp_path):
    episodes = read(tmp_path, "x,action,done\n1,1,0\n2,2,1\n3,3,0\n")
    assert [(e[1], e[3]) for e in episodes.values()] == [([1, 2], True), ([3], False)]


def test_a_last_row_without_an_action_is_the_final_observation(tmp_path):
    assert read(tmp_path, "x,action,reward\n1,5,1\n2,,\n") == {
        "0": ({"x": [1, 2]}, [5, 0], [1, 0], False)
    }


def test_parquet_with_list_columns(tmp_path):
    columns = {"Episode": [4, 4, 7], "obs": [[1.0, 2], [3, 4], [5, 6]], "action": [[1], [2], [3]]}
    pq.write_table(pa.table(columns), tmp_path / "log.parquet")
    episodes = read(tmp_path, None, "log.parquet")
    assert episodes == {
        "4": ({"obs": [[1, 2], [3, 4]]}, [1, 2], [0, 0], False),
        "7": ({"obs": [[5, 6]]}, [3], [0], False),
    }


def test_a_file_per_episode_with_chosen_columns_and_language(tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/take 10.csv").write_text("Q 1,Torque,Task\n3,0.25,wave\n")
    (tmp_path / "raw/take 9.tsv").write_text("task\tq_1\ttorque\npush\t1.5\t2\npush\t2.5\t4\n")
    convert(tmp_path / "raw", tmp_path / "out", action="Torque")
    first, second = read_episodes(tmp_path / "out")
    assert (first["observation/q_1"].tolist(), first["action"].tolist()) == ([1.5, 2.5], [[2], [4]])
    assert (
        second["language_instruction"].tolist() == [b"wave"] and "observation/torque" not in second
    )


def test_action_columns_are_matched_by_name_across_files(tmp_path):
    (tmp_path / "raw").mkdir()
    for number, text in enumerate(
        [
            "x,a_1,a_2,task\n0,1,100,go",
            "x,a_2,a_1,task\n0,100,1,go",
            "x,a_1,a_2,task\n0,1,100,",
            "x,a_1,a_3,task\n0,1,7,go",
        ]
    ):
        (tmp_path / f"raw/{number}.csv").write_text(text)
    manifest = convert(tmp_path / "raw", tmp_path / "raw/out", skip_bad=True)
    assert [episode["action"].tolist() for episode in read_episodes(tmp_path / "raw/out")] == [
        [[1, 100]]
    ] * 3
    assert "Its actions are a_1, a_3" in manifest["rejected"][0]["reason"]
    # The first output lies inside the source, and is not mistaken for it.
    assert (
        convert(tmp_path / "raw", tmp_path / "raw/again", skip_bad=True)["format"] == "table_logs"
    )


def test_parallel_environments_and_done_at_a_timeout(tmp_path):
    content = lines(
        "env_id,x,action,done,truncated", "0,1,1,0,0", "1,2,2,1,1", "0,3,3,1,0", "1,4,4,0,0"
    )
    found = {name: (episode[1], episode[3]) for name, episode in read(tmp_path, content).items()}
    assert found == {"0/0": ([1, 3], True), "1/0": ([2], False), "1/1": ([4], False)}
