from framekiln.core.model import memory


def test_the_memory_is_fitted_to_each_previews_own_size(kiln, monkeypatch):
    seen, real = [], memory.fitted
    monkeypatch.setattr(
        memory, "fitted", lambda model, workload, *a: seen.append(workload) or real(model, workload, *a)
    )
    kiln.train(steps=1, preview_prompts=("a --w 16", "b", "c"), preview_height=48, preview_steps=1)
    assert [(each.width, each.height, each.frames) for each in seen[0].previews] == [(16, 48, 1), (32, 48, 1)]
