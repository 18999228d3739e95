"""`ivalue.inspect`: sizes, what fits a screen, the inputs of models, and the notebook views."""

import io
import json
import random
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from torch import nn

import ivalue
from ivalue.cli import main
from ivalue.display.html import Line, tree_html
from tests.corpus import each_entry
from tests.files.making import saved

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SCREEN = 48


def entries(src, **options):
    return {row["path"]: row for row in ivalue.inspect(src, **options).as_dict()["entries"]}


def lines(src, **options):
    return [" ".join(line.split()) for line in str(ivalue.inspect(src, **options)).splitlines()]


def archive(module):
    torch.jit.save(module, file := io.BytesIO())
    return file.getvalue()


def transformer(blocks=6):
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    encoder = nn.TransformerEncoder(layer, blocks, enable_nested_tensor=False)
    return nn.ModuleDict({"embed": nn.Embedding(50, 8), "encoder": encoder})


def trained():
    model = transformer()
    optimizer = torch.optim.Adam(model.parameters())
    sum(each.sum() for each in model.parameters()).backward()
    optimizer.step()
    return {"epoch": 3, "model": model.state_dict(), "optimizer": optimizer.state_dict()}


FORMS = {
    "file": saved,
    "torch": lambda value: value,
    "arrays": lambda value: ivalue.load(saved(value)),
    "open": lambda value: ivalue.open(saved(value)),
    "stream": lambda value: io.BytesIO(saved(value)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
def test_what_is_shared_counts_once(form):
    flat, weight, matrix = torch.ones(100), torch.ones(4, 5), torch.ones(10, 2)
    value = {
        "views": {"a": flat[:60].view(6, 10), "b": flat[60:]},
        "flat": flat,
        "model": {"w": weight, "tied": weight.detach(), "turned": weight.t(), "again": weight},
        "columns": [matrix[:, 0], matrix[:, 1]],
        "slice": [torch.ones(1000)[:2]],
    }
    rows = entries(source := form(value))
    sizes = {name: (rows[name]["total_elements"], rows[name]["total_bytes"]) for name in
             ("views", "model", "columns", "slice", "")}  # fmt: skip
    assert sizes == {
        "views": (0, 0),
        "model": (20, 80),
        "columns": (20, 80),
        "slice": (2, 4000),
        "": (142, 4560),
    }
    assert rows["views.a"]["view_of"] == rows["views.b"]["view_of"] == "flat"
    assert rows["model.tied"]["tied_to"] == rows["model.again"]["tied_to"] == "model.w"
    assert rows["model.turned"]["view_of"] == "model.w"
    assert rows["slice.0"]["storage_bytes"] == 4000
    if not isinstance(source, io.BytesIO):
        assert "tied float32[4, 5] cpu 80 B tied to model.w" in lines(source)


def test_random_slices_count_each_element_of_their_storage_once():
    chance = random.Random(0)
    for _ in range(40):
        flat = torch.ones(50)
        spans = [sorted(chance.sample(range(51), 2)) for _ in range(chance.randint(1, 6))]
        data = saved({f"v{at}": flat[a:b] for at, (a, b) in enumerate(spans)})
        used = len({at for a, b in spans for at in range(a, b)})
        assert ivalue.inspect(data).totals["storage_bytes"] == 200
        totals = ivalue.inspect(data, select="v*").totals
        assert (totals["elements"], totals["storage_bytes"]) == (used, 4 * used)


def test_a_consolidated_tensordict_counts_as_its_tensors(cases):
    path = cases / "files" / "tensordict_consolidated.pt"
    for source in path, ivalue.load(path):
        totals = ivalue.inspect(source, stats=True).totals
        assert (totals["tensors"], totals["elements_by_dtype"]) == (2, {"float32": 9})


def test_weights_and_optimizer_state_are_told_apart():
    value = trained()
    count = sum(each.numel() for each in value["model"].values())
    rows = entries(saved(value), depth=1)
    assert list(rows) == ["", "epoch", "model", "optimizer"]
    assert rows["model"]["total_elements"] == count
    assert rows["optimizer"]["total_elements"] == 2 * count + len(value["model"])
    assert list(entries(value, depth=1, sort="size")) == ["", "optimizer", "model", "epoch"]


def test_depth_counts_the_steps_of_dotted_names():
    model = transformer()
    block = sum(each.numel() for each in model["encoder"].layers[0].parameters())
    for value in model.state_dict(), saved(model), model:
        rows = entries(value, depth=3)
        assert rows["encoder.layers.4"]["total_elements"] == block
        assert "embed.weight" in rows and "encoder.layers.4.norm1" not in rows


def test_select():
    state = {"a.w": torch.ones(2), "a.b": torch.ones(3), "c.w": torch.ones(4)}
    value = {"model": state, "ema": state, "step": 1}
    assert list(entries(value, select="model.*.w")) == ["", "model", "model.a.w", "model.c.w"]
    assert ivalue.inspect(value, select=["ema", "step"]).totals["elements"] == 9
    assert ivalue.inspect(value, select="ema.a").totals["elements"] == 5
    with pytest.raises(ivalue.UsageError, match="no name matches 'modle'; the first names are"):
        ivalue.inspect(value, select=["ema", "modle"])


@pytest.mark.parametrize(
    "options", [{"depth": -1}, {"depth": "2"}, {"sort": "name"}, {"select": 3}, {"member": "a"}]
)
def test_bad_options(options):
    with pytest.raises(ivalue.UsageError, match=next(iter(options))):
        ivalue.inspect({"a": 1}, **options)


def test_blocks_fold_as_blocks_but_not_one_that_differs():
    model = transformer(12)
    model["encoder"].layers[7].linear1 = nn.Linear(8, 3)
    for value in saved(model.state_dict()), saved(model):
        text = "\n".join(lines(value))
        assert "... 10 more like it: 1, 2, 3, 4, ..." in text
        assert "\nencoder.layers.7.* " in text or "\n7 nn.TransformerEncoderLayer" in text


def random_tree(chance, depth):
    if not depth or chance.random() < 0.2:
        return chance.choice([np.ones(chance.randint(1, 40), np.float32), 1, "text"])
    count = chance.choice([1, 3, 30 if depth < 3 else 6])
    steps = ["a", "b", "0", "1", "2", "block"]
    keys = [".".join(chance.choices(steps, k=chance.randint(1, 3))) for _ in range(count)]
    return {key: random_tree(chance, depth - 1) for key in keys}


def test_any_value_fits_a_screen_and_all_shows_everything():
    chance = random.Random(1)
    for _ in range(15):
        value = {"tree": random_tree(chance, 3), "words": {f"w{n}x": n for n in range(99)}}
        shown, everything = lines(value), lines(value, all=True)
        assert len(shown) <= SCREEN and any(line.startswith("words") for line in shown)
        tensors = ivalue.inspect(value).totals["tensors"]
        assert sum("float32[" in line for line in everything) == tensors


@each_entry(lambda entry: not entry.get("trained"))
def test_real_files_fit_a_screen(entry):
    assert len(lines(entry["path"])) <= SCREEN


class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.embed = nn.Conv2d(6, 4, 1, groups=2), nn.Embedding(9, 2)
        self.linear, self.gru = nn.Linear(5, 2).double(), nn.GRU(3, 2)

    def forward(self, image, ids, x, steps, sometimes, flag: bool):
        extra = self.linear(sometimes) if flag else sometimes
        return self.conv(image / 255), self.embed(ids), self.linear(x), self.gru(steps), extra


def test_a_model_starts_with_its_signature_and_what_its_first_layers_ask():
    shown = lines(archive(torch.jit.script(Stem())))
    assert shown[1].startswith("forward(image: Tensor, ids: Tensor, x: Tensor")
    assert shown[2:7] == [
        "image: [?, 6, ?, ?] for a convolution",
        "ids: int64 for an embedding of 9 rows",
        "x: float64[..., 5] for a linear layer",
        "steps: float32[?, ?, 3] for a recurrent layer",
        "attributes that calls change: none",
    ]


def test_a_traced_model_has_its_examples_and_no_noise():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5))
    data = archive(torch.jit.trace(model, torch.ones(7, 3)))
    assert lines(data)[2] == "input: float32[7, 3] as traced"
    assert ivalue.inspect(ivalue.load(data)).script["inputs"][0]["shape"] == "[..., 3]"
    brief, full = str(ivalue.inspect(data)), str(ivalue.inspect(data, all=True))
    for noise in "training", "_is_full_backward_hook", "___torch_mangle_", "aten::linear":
        assert noise in full and noise not in brief


def test_several_inputs(tmp_path, capsys):
    paths = [tmp_path / name for name in ("a.pt", "broken.pt", "b.pt")]
    for path, data in zip(paths, [saved(trained()), b"text", saved([torch.ones(2)])], strict=True):
        path.write_bytes(data)
    assert main(["inspect", *map(str, paths), "--depth", "2", "--sort", "size"]) == 1
    printed = capsys.readouterr()
    assert printed.out == f"{ivalue.inspect(paths[::2], depth=2, sort='size')}\n"
    assert "broken.pt" in printed.err
    assert main(["inspect", *map(str, paths[::2]), "--json"]) == 0
    assert [each["file"] for each in json.loads(capsys.readouterr().out)] == [*map(str, paths[::2])]


@pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
def test_statistics_of_large_views(form):
    data = torch.randn(600, 500, generator=torch.manual_seed(0))
    value = {"whole": data, "turned": data.t(), "part": data[5:, ::3], "few": data[0, :99].clone()}
    rows = entries(form(value), stats=True)
    for name, tensor in value.items():
        right = tensor.min().item(), tensor.max().item(), tensor.double().mean().item(), 0
        assert tuple(rows[name]["stats"].values()) == pytest.approx(right)
        counts, sampled = torch.histc(tensor, 32).numpy(), np.array(rows[name]["histogram"])
        assert np.abs(sampled / sampled.sum() - counts / counts.sum()).max() < 0.015


class Page(HTMLParser):
    """Checks that tags are balanced, and keeps them and the text."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self._open = [], "", []
        self.feed(html)
        assert not self._open

    def handle_starttag(self, tag, attrs):
        assert {name for name, _ in attrs} <= {
            *("class", "style", "open", "d", "viewbox", "preserveaspectratio")
        }
        self.tags.append(tag)
        self._open.append(tag)

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        self.text += data * (self._open[-1:] != ["style"])


def test_names_stay_text_in_every_view():
    name = "<script>&amp;</div>"
    value = {name: {name: np.ones(3, np.float32), "note": name}}
    other = {name: {name: np.zeros(3, np.float32), name * 2: name}}
    inner = nn.ModuleDict({name: nn.Linear(1, 1)})
    views = [
        ivalue.inspect(value, stats=True),
        ivalue.open(saved({name: torch.ones(1)})),
        ivalue.diff(value, other),
        ivalue.diff(value, other, depth=1),
        ivalue.load(archive(torch.jit.script(inner))),
    ]
    for view in views:
        page = Page(view._repr_html_())
        assert name in page.text and "details" in page.tags
        assert set(page.tags) <= {"div", "style", "span", "details", "summary", "svg", "path"}
    assert "svg" in Page(views[0]._repr_html_()).tags
    assert "no differences" in Page(ivalue.diff(value, value)._repr_html_()).text


def test_folded_blocks_can_be_opened_in_a_notebook():
    summary = ivalue.inspect(transformer().state_dict())
    name = "encoder.layers.5.linear1.weight"
    assert name in Page(summary._repr_html_()).text and name not in str(summary)


def test_any_depths_give_balanced_html():
    chance = random.Random(2)
    for count in 0, 1, 30, 3000:
        page = Page(tree_html("title", [Line(chance.randrange(60), "x") for _ in range(count)]))
        assert page.text.count("x") == min(count, 2000)


def test_a_star_import_hides_neither_open_nor_inspect():
    exec("import inspect\nfrom ivalue import *", names := {})
    assert "open" not in names and names["inspect"].__name__ == "inspect"
    assert not callable(names["inspect"])
