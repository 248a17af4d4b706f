import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.conversion.frames import encode_jpeg
from pipelines.conversion.settings import Settings
from pipelines.conversion.source import Rejected, Source
from pipelines.sources.formats import Format
from tests.support import convert, read_episodes, solid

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("task", ["öffne die Tür", "90°", "“go” — €"])
def test_text_keeps_its_letters_however_late_they_come(tmp_path, encoding, task):
    content = lines("x,action,task", *["1,2," + "go" * 500] * 300, f"1,2,{task}")
    (tmp_path / "log.csv").write_text(content, encoding)
    steps = Source(str(tmp_path), Format.find("table_logs"), Settings()).steps("log.csv", "0", None)
    assert steps.columns["language_instruction"][-1].decode() == task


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
        ('x,action,task\n1,2,go\n3,4,"go\n5,6,go\n', "after line 2 opens a quote"),
        ('x,action,task\n1,2,"go\n3,4,go\n5,6,"go\n7,8,go\n', "after line 1 opens a quote"),
        (lines("x,y,action", "nan,nan,1", "1,1,1", "2,2,2"), "Step 0 is not finite"),
        (HEADER, "no rows"),
        ("", "It is empty"),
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


@pytest.mark.parametrize("name", ["next.truncated", "TimeLimit.truncated"])
def test_a_time_limit_under_a_library_name_is_no_termination(tmp_path, name):
    assert read(tmp_path, lines(f"x,action,done,{name}", "1,5,0,0", "2,6,1,1")) == {
        "0": ({"x": [1, 2]}, [5, 6], [0, 0], False)
    }


def test_a_quoted_cell_may_have_several_lines(tmp_path):
    content = 'q,action,task\n"[1, 2,\n 3, 4, 5, 6]",1,"lift it,\nturn 90, then stop"\n'
    assert read(tmp_path, content)["0"][0] == {"q": [[1, 2, 3, 4, 5, 6]]}


def steps_of(tmp_path, content, **settings):
    """Each episode's `Steps` by name, and all the warnings as one text. A dict becomes Parquet."""
    name = "log.parquet" if isinstance(content, dict) else "log.csv"
    if isinstance(content, dict):
        pq.write_table(pa.table(content), tmp_path / name)
    else:
        (tmp_path / name).write_text(content, "utf-8")
    source = Source(str(tmp_path), Format.find("table_logs"), Settings(**settings))
    entries, warnings = source.entries(name)
    episodes = {entry.name: source.steps(name, entry.name, None) for entry in entries}
    return episodes, " ".join([*warnings, *(w for s in episodes.values() for w in s.warnings)])


def column(steps, key):
    return steps.columns[key].ravel().tolist()


@pytest.mark.parametrize(
    ("ids", "names"),
    [
        ("1.1 1.2 1.10", "1.1 1.2 1.10"),
        ("007 7 08", "007 7 8"),
        ("1e3 1000", "1e3 1000"),
        ("1 2 3 3b", "1 2 3 3b"),
        ("9007199254740992 9007199254740993",) * 2,
        ("18446744073709551616 18446744073709551617",) * 2,
        ("-9007199254740992 -9007199254740993",) * 2,
        ("001 002 3.0 4.50", "1 2 3 4.5"),  # Datasets that exist have these names.
    ],
)
def test_episode_ids_are_text(tmp_path, ids, names):
    rows = [f"{name},{n},1" for n, name in enumerate(ids.split()) for _ in range(2)]
    episodes, _ = steps_of(tmp_path, lines("episode,x,action", *rows))
    values = {name: column(steps, "observation/x") for name, steps in episodes.items()}
    assert values == {name: [n, n] for n, name in enumerate(names.split())}


def timed(header, times):
    return lines(
        f"{header},x,action", *(f"{time},{n},1" for n, time in enumerate(times.split("|")))
    )


@pytest.mark.parametrize(
    ("header", "times", "settings", "warning"),
    [
        ("Time (s)", "7.5|7.52|7.54", {}, ""),
        ("t [ms]", "100|120|140", {}, ""),
        ("elapsed_µs", "0|20000|40000", {}, ""),
        ("stamp_ns", "1700000000000000001|1700000000020000001|1700000000040000001", {}, ""),
        ("unix_time_s", "1700000000.000000001|1700000000.020000001|1700000000.040000001", {}, ""),
        ("sec,nanosec", "5,990000000|6,10000000|6,30000000", {}, ""),
        ("header.stamp.nanosec,header.stamp.sec", "990000000,5|10000000,6|30000000,6", {}, ""),
        (
            "timestamp",
            "2025-03-30T00:59:59.98Z|2025-03-30 02:00:00+01:00|2025-03-30T01:00:00.02Z",
            {},
            "",
        ),
        ("step,time", "0,09:59:59.98|1,10:00:00|2,10:00:00.02", {}, ""),
        ("time", "100|120|140", {"options": {"time_unit": "ms"}}, ""),
        ("time", "01/02/2025 9:00:00|01/02/2025 9:00:00.02|01/02/2025 9:00:00.04", {}, ""),
        ("time", "100|120|140", {"fps": 50}, ""),
        ("timestamps", "0|0.02|0.04", {}, "taken to be in s"),
        ("%time", "1700000000000|1700000000020|1700000000040", {}, "taken to be in ms"),
    ],
)
def test_time_columns_give_timestamps_and_stay_out_of_the_state(
    tmp_path, header, times, settings, warning
):
    episodes, said = steps_of(tmp_path, timed(header, times), **settings)
    assert column(episodes["0"], "timestamp") == pytest.approx([0, 0.02, 0.04], abs=1e-12)
    assert episodes["0"].fps == 50 and warning in said and bool(said) == bool(warning)
    assert [key for key in episodes["0"].fields if "observation" in key] == ["observation/x"]


@pytest.mark.parametrize(
    ("header", "times", "warning"),
    [
        ("timestamps", "100|120|140", "options.time_unit"),
        ("time (min)", "0.1|0.2|0.3", "unknown unit"),
        ("time", "01/02/2025 10:00|01/02/2025 10:01", "Write times as"),
        ("t", "0|1|2", ""),
        ("frame", "0|2|4", ""),
        ("recv", "1700000000|1700000001", "observation takes in recv"),
        ("cmd_stamp", "1|2", "action takes in cmd_stamp"),
        ("field.header.seq", "7|8", "observation takes in field.header.seq"),
    ],
)
def test_a_time_of_unknown_meaning_gives_no_timestamps(tmp_path, header, times, warning):
    episodes, said = steps_of(tmp_path, timed(header, times))
    assert "timestamp" not in episodes["0"].fields and episodes["0"].fps is None
    assert warning in said and bool(said) == bool(warning)


def test_parquet_dates_images_and_lists(tmp_path):
    jpeg, start = encode_jpeg(solid((200, 0, 0))[0], 90), datetime.datetime(2025, 1, 1)
    columns = {
        "recorded": [start + datetime.timedelta(seconds=n / 4) for n in range(3)],
        "q": [[1.0, 2], [3, 4], [5, 6]],
        "cam": [jpeg] * 3,
        "contacts": [[1.0], [], [1, 2]],
        "action": [[1.0, 2], [3, 4], None],
    }
    steps = steps_of(tmp_path, columns, exclude=("contacts",))[0]["0"]
    assert steps.fps == 4 and steps.columns["observation/cam"] == [jpeg] * 3 and steps.has_filler
    assert steps.names == {"observation/q": ["q[0]", "q[1]"]}
    with pytest.raises(Rejected, match=r"'contacts'.*exclude it"):
        steps_of(tmp_path, columns)
    with pytest.raises(Rejected, match="2 columns 'x'"):
        steps_of(tmp_path, {"x": [1], "X": [2]})


def test_lists_in_text_cells_are_vectors(tmp_path):
    content = 'q,action,notes\n"[1, 2]",[ 1.  -2.5],\n"[3, 4]",[3e-1 4],\n'
    steps = steps_of(tmp_path, content)[0]["0"]
    assert steps.columns["observation/q"].tolist() == [[1, 2], [3, 4]]
    assert column(steps, "action") == [1, -2.5, 0.3, 4] and steps.unused == ["notes (empty)"]
    with pytest.raises(Rejected, match=r"Line 4 has '\[5\]' where a list of 2"):
        steps_of(tmp_path, content + "[5],[1 2],\n")


def test_indexed_columns_keep_their_order_in_the_action_and_warn_of_the_states(tmp_path):
    names = [f"{stem}[{n}]" for stem in ("q", "cmd") for n in range(11)]
    episodes, said = steps_of(tmp_path, lines(",".join(names), ",".join(map(str, range(22)))))
    assert column(episodes["0"], "action") == list(range(11, 22))
    assert episodes["0"].names["action"] == names[11:] and "q[10] comes before q[1]" in said


@pytest.mark.parametrize("name", ["next_x", "x_next"])
def test_next_columns_give_the_final_observation(tmp_path, name):
    content = lines(f"x,action,{name},done", "1,5,2,0", "2,6,3,1", "7,5,8,1", "0,5,4,1")
    episodes, said = steps_of(tmp_path, content)
    assert [column(s, "observation/x") for s in episodes.values()] == [[1, 2, 3], [7, 8], [0, 4]]
    assert list(episodes["0"].names) == ["observation/x"] and not episodes["0"].unused
    assert "differ" not in said
    assert f"'{name}' differ" in steps_of(tmp_path, content.replace("3,1", "3,0"))[1]


@pytest.mark.parametrize(
    ("rows", "options", "states"),
    [
        # Each ends at the next one's start, so the last one's next observation is a reset too.
        ("1,2,0 2,7,1 7,0,1 0,4,1", {}, [[1, 2], [7], [0]]),
        ("1,2,0 2,7,1 7,0,1 0,4,0", {}, [[1, 2], [7], [0, 4]]),
        ("1,2,0 2,7,1 7,0,1", {"autoreset": "disabled"}, [[1, 2, 7], [7, 0]]),
        ("1,2,0 2,7,1", {"autoreset": "same_step"}, [[1, 2]]),
        ("1,2,0 2,3,1 3,7,0 7,8,1", {"autoreset": "next_step"}, [[1, 2, 3], [7, 8]]),
        ("1,2,0 2,3,0 7,8,1 5,6,1", {"split_at_jumps": True}, [[1, 2, 3], [7, 8], [5, 6]]),
        ("1,2,0 2,3,0 7,8,1", {"split_at_jumps": False}, [[1, 2, 7]]),
    ],
)
def test_logs_take_the_options_of_the_array_formats(tmp_path, rows, options, states):
    content = lines("action,x,next_x,done", *(f"1,{row}" for row in rows.split()))
    episodes, said = steps_of(tmp_path, content, options=options)
    assert [column(steps, "observation/x") for steps in episodes.values()] == states
    assert "autoreset" not in said and "split_at_jumps" not in said


@pytest.mark.parametrize("ending", ["2,6,0|3,,1", "2,6,1|3,,", "2,6,1|3,,1"])
def test_an_end_flag_may_stand_beside_the_last_action_or_the_final_observation(tmp_path, ending):
    episodes, _ = steps_of(tmp_path, lines("x,action,done", *(["1,5,0", *ending.split("|")] * 2)))
    outcomes = [(column(s, "observation/x"), s.has_filler, s.terminated) for s in episodes.values()]
    assert outcomes == [([1, 2, 3], True, True)] * 2


def test_actions_that_are_one_step_late_are_noticed_and_can_be_moved(tmp_path):
    content = lines("x,action,reward,is_first", *["1,0,0,1", "2,5,1,0", "3,6,2,0"] * 2)
    assert "observed_after_action" in steps_of(tmp_path, content)[1]
    with pytest.raises(Rejected, match=r"line 2.*observed_after_action"):
        steps_of(tmp_path, content.replace("1,0,0,1", "1,,,1"))
    episodes, said = steps_of(tmp_path, content, options={"observed_after_action": True})
    assert len(episodes) == 2 and not said
    assert [column(episodes["1"], key) for key in ("action", "reward")] == [[5, 6, 0], [1, 2, 0]]


def test_every_chosen_part_of_a_late_action_is_moved(tmp_path):
    content = lines("x,action,grip", "1,,", "2,5,50", "3,6,60")
    settings = {"action": ("action", "grip"), "options": {"observed_after_action": True}}
    steps = steps_of(tmp_path, content, **settings)[0]["0"]
    assert column(steps, "action") == [5, 50, 6, 60, 0, 0] and not steps.unused


def test_a_header_between_episodes_gives_no_warning(tmp_path):
    assert not steps_of(tmp_path, lines("x,action,done", "1,1,0", "2,2,1") * 2)[1]


def test_a_parquet_flag_may_be_missing_beside_the_final_observation(tmp_path):
    columns = {"x": [1.0, 2, 3], "action": [1.0, 2, None], "done": [False, True, None]}
    steps = steps_of(tmp_path, columns)[0]["0"]
    assert steps.length == 3 and steps.has_filler and steps.terminated


def test_reset_rows_are_noticed_and_can_become_final_observations(tmp_path):
    episode = ["0,1,1,0", "1,1,1,0", "2,1,1,0", "3,1,1,1"]
    content = lines("x,action,reward,done", *episode, "4,9,0,0", *episode)
    assert "options.autoreset=next_step" in steps_of(tmp_path, content)[1]
    assert not steps_of(tmp_path, content.replace("4,9,0,0\n", ""))[1]
    first, second = steps_of(tmp_path, content, options={"autoreset": "next_step"})[0].values()
    assert column(first, "observation/x") == [0, 1, 2, 3, 4] and first.terminated
    assert column(first, "action") == [1, 1, 1, 1, 0] and second.length == 4


@pytest.mark.parametrize(
    ("content", "options", "warning"),
    [
        ("episode,x\n0,1\n0,2\n1,3\n0,4\n", {}, "comes back"),
        ("episode,x,done\n0,1,1\n0,2,0\n", {}, "after an end flag"),
        ("x,action\n1,1\nx,action\n7,7\n", {}, "header is repeated inside it"),
        ("episode,x\n7,1\n007,2\n", {}, "007 and 7"),
        ("episode,x\n0,1\n", {"max_episode_steps": 5}, "max_episode_steps` does nothing"),
        ("x\n1\n", {"split_at_jumps": True}, "split_at_jumps` does nothing"),
        ("x\n1\n", {"autoreset": "next_step"}, "autoreset` does nothing"),
        ({"x": np.arange(2)}, {"decimal": ","}, "decimal` does nothing"),
    ],
)
def test_doubtful_logs_and_idle_options_are_reported(tmp_path, content, options, warning):
    assert warning in steps_of(tmp_path, content, options=options)[1]
