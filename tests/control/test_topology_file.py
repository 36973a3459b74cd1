"""Reading a topology from files as people save them, and the messages for mistakes."""

import json

import pytest
import yaml

from ctrlplane._client import topology_syntax
from ctrlplane._client.topology_file import read_topology
from ctrlplane._schema.topology import Rule, Topology

PLAIN = """\
links:
  - kind: full-mesh
    select: {role: trainer, rank: 0, warm: true}
  - kind: bipartite
    to: {role: décode😀}
    transport: rdma
    qp_num: 4
"""
EXPECTED = Topology(
    [
        Rule("full-mesh", {"role": "trainer", "rank": "0", "warm": "true"}),
        Rule("bipartite", {}, {"role": "décode😀"}, "rdma", 4),
    ]
)
AS_DATA = {
    "links": [
        {"kind": "full-mesh", "select": {"role": "trainer", "rank": 0, "warm": True}},
        {"kind": "bipartite", "to": {"role": "décode😀"}, "transport": "rdma", "qp_num": 4},
    ]
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        file = tmp_path / "mesh.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_topology(file)

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        f"---\n{PLAIN}---\n",
        PLAIN.replace("links", "Links").replace("kind", "KIND").replace("rdma", "RDMA"),
        PLAIN.replace("full-mesh", "Full Mesh").replace("qp_num: 4", "qpNum: '4'"),
        PLAIN.replace("qp_num: 4", "qp_num: 04"),
        PLAIN.replace("true", "True").replace("rank: 0", 'rank: "0"'),
        PLAIN.replace("{role: trainer,", "{<<: {role: trainer, rank: 9},"),
        json.dumps(AS_DATA, indent="\t"),
        json.dumps(AS_DATA, indent="\t", ensure_ascii=False) + "  # a comment",
        json.dumps(AS_DATA).encode("utf-16"),
        json.dumps(AS_DATA, separators=(",", ":")).encode("utf-8-sig"),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(read, content):
    assert read(content) == EXPECTED


def test_a_mapping_is_read_as_a_file_is():
    assert read_topology(AS_DATA) == EXPECTED
    with pytest.raises(ValueError, match=r"the topology, links\[0\]: unknown key 'knd'"):
        read_topology({"links": [{"knd": "ring"}]})


@pytest.mark.parametrize("typed", ["no", "on", "010", "1.10", "1e3", "12:30", "2026-01-02", "Big"])
def test_a_label_stays_as_it_was_typed(read, typed):
    (rule,) = read(f"links:\n- kind: ring\n  select:\n    zone: {typed}\n").links
    assert rule.select == {"zone": typed}


@pytest.mark.parametrize("other", ["a", "\\ud83d\\ude00"])  # Only `json` reads the second.
@pytest.mark.parametrize("typed", ["1.10", "1e3", "true"])
def test_a_label_in_json_stays_as_it_was_typed(read, typed, other):
    select = f'{{"zone": {typed}, "other": "{other}"}}'
    (rule,) = read(f'{{"links": [{{"kind": "ring", "select": {select}}}]}}').links
    assert rule.select["zone"] == typed


def test_a_rule_that_overrides_a_merged_key_can_be_merged_again(read):
    text = "links:\n- &a {<<: {kind: ring, qp_num: 2}, qp_num: 3}\n- {<<: *a, transport: tcp}"
    assert read(text).links == [Rule("ring", qp_num=3), Rule("ring", transport="tcp", qp_num=3)]


@pytest.mark.parametrize(
    "content",
    [
        '{"links": [{"kind": "ring", "select": {"path": "//a/*"}}]}  # or // this',
        "{links: [{kind: ring, select: {path: //a/*}}]}",
        "links:\n- kind: ring\n  select:\n    path: //a/*",
    ],
)
def test_slashes_in_a_value_are_no_comment(read, content):
    assert read(content).links[0].select == {"path": "//a/*"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("links:\n", "line 1, links: expected a list"),
        ("- kind: ring", "line 1: expected the keys links"),
        ("link: []", "line 1: unknown key 'link'; did you mean 'links'"),
        ("links:\n- kind: ring\n  selct: {}", r"line 3, links\[0\]: .* did you mean 'select'"),
        ("links:\n- kind: mesh", r"line 2, links\[0\].kind: .* did you mean 'full-mesh'"),
        ("links:\n- kind: qqq", "choose from full-mesh, ring, star, bipartite"),
        ("links:\n- select: {}", "`kind` is missing"),
        ("links:\n- kind: star", "needs `to`"),
        ("links:\n- {kind: ring, to: {a: b}}", "takes no `to`"),
        ("links:\n- kind: ring\n  select:\n  role: x", r"line 4, links\[0\]: unknown key 'role'"),
        ("links:\n- kind: ring\n  select:\n", r"links\[0\].select: expected labels"),
        ("links:\n- kind: ring\n  select: {role:x}", "write `role: x`"),
        ("links:\n- kind: ring\n  select: {role: [x]}", "select.role: expected one value"),
        ("links:\n- kind: ring\n  Kind: star", "line 3.* given twice"),
        ("links:\n- {kind: ring, transport: rmda}", "did you mean 'rdma'"),
        ("links:\n- {kind: ring, qp_num: 0}", "line 2.* >= 1 .*qp_num"),
        ("links:\n- kind: ring\n  select: {a: b, a: c}", "line 3: 'a' is given twice"),
        ('{"links": [], "links": ["\\ud83d\\ude00"]}', "mesh.yaml: 'links' is given twice"),
        pytest.param("- " * 400_000, "nested too deeply", id="deep"),
        ("links:\n\t- kind: ring", "line 2: .* indent with spaces"),
        ("links: []\n---\nlinks: []", "line 3: a second document"),
        ("links: &a\n- &b {<<: *b}", r"line 2: the alias \*b is inside the value"),
        pytest.param("links:\n- {kind: ring, qp_num: %s}" % ("9" * 5000), "qp_num", id="number"),
        ("links: [] # d\xe9j\xe0".encode("latin-1"), "mesh.yaml: .*save it as UTF-8"),
        ("links: \x01", "characters are not allowed"),
        ('// mesh\n{"links": []}', "line 1: JSON does not allow"),
        ('{\n  // none yet\n  "links": []\n}', "line 2: JSON does not allow"),
        ('{"links": [\n{"kind": "ring"},// it\'s all\n]}', "line 2: JSON does not allow"),
        ('{"links": []}\n\n/* the\nend */', "line 3: JSON does not allow"),
        ('{"links": [{"kind": "ring", "select": {/* x */ "a": "b"}}]}', "line 1: JSON does not"),
        ('{"links": [ # a\n{"kind": "ring", "select": {"a": 1 // b\n}}]}', "line 2: JSON does not"),
    ],
)
def test_a_mistake_is_named_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def _doubling(form):
    steps = "".join(f", &a{n + 1} {form.replace('*', f'*a{n}')}" for n in range(40))
    return f"links:\n- kind: ring\n  select: {{<<: [&a0 {{r: x}}{steps}]}}"


_LABELS = ", ".join(f"l{number}: {'x' * 1000}" for number in range(60))
_TOO_LARGE = {
    "merges": (_doubling("{<<: [*, *]}"), r"line 3: the alias \*a1\d expands it past .* 100,000"),
    "lists": (_doubling("[*, *]"), r"the alias \*a1\d expands it"),
    "text": (f"links: [&a {'x' * 500_000}{', *a' * 9}]", "past the limit of 2,097,152 characters"),
    "rules": (f"links: [&a {{kind: ring, select: {{{_LABELS}}}}}{', *a' * 9}]", "limit is 524288"),
    "values": (f"links: [{'a,' * 100_000}]", "goes past the limit of 100,000 keys and values"),
    "directives": ("".join(f"%TAG !a{n}! b\n" for n in range(60_000)), "100 `%` directives"),
    "bytes": ("#" * (2**20 + 1), "over the limit of 1048576 bytes"),
}


@pytest.mark.parametrize(("content", "message"), _TOO_LARGE.values(), ids=_TOO_LARGE)
def test_a_file_past_a_limit_is_refused_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_a_mapping_that_repeats_itself_is_refused():
    with pytest.raises(ValueError, match="over the limit of 100,000"):
        read_topology(yaml.safe_load(_doubling("[*, *]").replace("<<", "a")))


def test_a_topology_of_the_most_keys_is_read(read):
    labels = ", ".join(f"l{number}: x" for number in range(64))
    first = f"&a {{kind: star, select: &b {{{labels}}}, to: *b, transport: tcp, qp_num: 2}}"
    assert len(read(f"links: [{first}{', {<<: *a}' * 255}]").links) == 256


@pytest.mark.parametrize("loader", [topology_syntax._LOADER, yaml.SafeLoader])
@pytest.mark.parametrize("bad", ['"\\U99999999"', '"\\U00110000"', '"\\ud800"', "!<%ed%a0%80> a"])
def test_a_bad_escape_is_a_mistake_with_either_parser(read, monkeypatch, loader, bad):
    monkeypatch.setattr(topology_syntax, "_LOADER", loader)
    with pytest.raises(ValueError, match=r"^\S+mesh.yaml[,:]"):
        read(f"links:\n- kind: ring\n  select: {{a: {bad}}}")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"absent.yaml.*No such file"):
        read_topology(tmp_path / "absent.yaml")
