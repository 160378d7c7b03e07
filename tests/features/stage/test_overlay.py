"""The launcher's overlay step, with more lower layers than a stage has."""

import jail
from jail.owner import plans


def test_the_topmost_layer_wins_and_no_layer_is_written(ws, tmp_path, monkeypatch):
    top = tmp_path / "top"
    top.mkdir()
    (top / "both").write_text("top\n")
    (ws / "both").write_text("bottom\n")
    (ws / "one").write_text("only below\n")
    real = plans.plan

    def with_two_layers(request, host):
        made = real(request, host)
        overlay, *rest = made.spec.steps
        steps = (overlay._replace(layers=(str(top), *overlay.layers)), *rest)
        return made._replace(spec=made.spec._replace(steps=steps))

    monkeypatch.setattr(plans, "plan", with_two_layers)
    result = jail.run(["sh", "-c", "echo more >> both; cat both one"], "dev", stage=True)
    assert result.stdout == b"top\nmore\nonly below\n"
    assert ((top / "both").read_text(), (ws / "both").read_text()) == ("top\n", "bottom\n")
