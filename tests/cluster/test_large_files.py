"""A cluster file's work grows with its nodes, and no small file stands for an enormous one."""

import cProfile
import pstats

import pytest

HEAD = "model: m\nnpu_per_node: 8\n"
SERVE = "vllm serve m -ep -tp 8 -dpl 1 -dpa $MASTER_IP -dp"


def repeated(nodes, entry):
    return f"{HEAD}num_nodes: {nodes}\ndeployment:\n- &node {entry}\n" + "- *node\n" * (nodes - 1)


def one_instance(nodes):
    followers = repeated(nodes, f"{{server_cmd: {SERVE} {nodes} -dpr $NODE_INDEX --headless}}")
    return followers.replace("deployment:\n", f"deployment:\n- server_cmd: {SERVE} {nodes}\n").removesuffix("- *node\n")


def pairs_in_two_roles(nodes):
    kv = """--kv-transfer-config '{"kv_role": "kv_both", "kv_connector_extra_config": {"decode": {"tp_size": 8}}}'"""
    return (
        f"{HEAD}num_nodes: {nodes}\neplb: true\nenv_common: {{API_KEY: hush-$NODE_INDEX}}\ndeployment:\n"
        f"- &leader\n  server_cmd: >\n    {SERVE} 2 {kv}\n- &follower {{server_cmd: {SERVE} 2 -dpr 1 --headless}}\n"
        + "- *leader\n- *follower\n" * (nodes // 2 - 1)
        + f"disaggregated_prefill: {{prefiller_host_index: [0, 1], decoder_host_index: {list(range(2, nodes))}}}"
    )


@pytest.mark.parametrize("make", [pytest.param(one_instance, marks=pytest.mark.slow), pairs_in_two_roles])
def test_four_times_the_nodes_take_about_four_times_the_calls(check, tmp_path, make):
    def calls(nodes):
        (path := tmp_path / "cluster.yaml").write_text(make(nodes))
        with cProfile.Profile() as profile:
            result = check(path)
        assert (len(result["nodes"]), result["warnings"]) == (nodes, [])
        assert "hush" not in str(result)
        return pstats.Stats(profile).total_calls

    calls(4)  # imports
    fixed = calls(4)
    assert (calls(132) - fixed) / (calls(36) - fixed) < 5


TREE = "a0: &a0 [1, 1, 1, 1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 10}]\n" for n in range(1, 10))
ONE, MANY = repeated(1, "{server_cmd: x}"), repeated(1024, "{server_cmd: x}")
LONG = f"env_common:\n  A: {'x' * 120_000}\n"
RANKS = "{port_start: 1, dp_rpc_port: 1, dp_address: a, dp_size: 65536, tp_size: 65536}"
ENORMOUS = {
    "its aliases stand for more": TREE + ONE,
    "refers to itself": f"a: &a [*a]\n{ONE}",
    "env_common.B: its variables nest too deeply or give more": f"{LONG}  B: {'$A' * 40_000}\n{ONE}",
    "come to more than 64 MiB": LONG + "".join(f"  B{n}: $A\n" for n in range(1000)) + ONE,
    "over all servers, the commands": LONG + MANY,
    "arguments and variables over all servers": "env_common:\n" + "".join(f"  V{n}: 1\n" for n in range(2000)) + MANY,
    "more than 262,144 characters": repeated(1, f"{{server_cmd: {'x' * 300_000}}}"),
    "65536 devices of one node": "model: m\nnum_nodes: 2\nnpu_per_node: 65536\n"
    f"routing: {{type: disaggregated_prefill, groups: {{prefiller: [0], decoder: [1]}}}}\n"
    f"config: [{RANKS}, {RANKS}]\ntemplates: [{{}}, {{}}]",
}


@pytest.mark.parametrize("cause", ENORMOUS)
def test_a_small_file_that_stands_for_an_enormous_one_is_refused(cli, tmp_path, cause):
    (path := tmp_path / "cluster.yaml").write_text(ENORMOUS[cause])
    status, _, err = cli("launch", path, "--check")
    assert status == 2 and cause in err
