"""The spec that we would write for a dataset, for its user to check and paste."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oxe_loader.catalog import inference
from oxe_loader.catalog.columns import Columns, Constant
from oxe_loader.catalog.spec_files import spec_to_yaml
from oxe_loader.sources.protocol import Source


def propose_spec(source: Source) -> str:
    """YAML that fits the source as it stands. Each choice that was a guess has a comment."""
    schema = source.schema
    action, state = inference.infer_action(schema), inference.infer_state(schema)
    cameras, instruction = inference.infer_cameras(source), inference.infer_instruction(source)
    absolute, unnormalized = inference.infer_absolute(source, [part.fit(schema) for part in action.value])
    lines = spec_to_yaml(
        cameras=cameras.value,
        depth=inference.infer_depth(schema, cameras.value),
        action=_written(action.value),
        state=_written(state.value),
        instruction=instruction.value,
        absolute="all" if absolute is None else absolute,
        unnormalized=unnormalized,
    ).splitlines()
    comments = {
        "cameras": cameras.doubt,
        "action": action.doubt,
        "state": state.doubt,
        "instruction": instruction.doubt,
        "absolute": "dimensions that are targets (joint angles, a gripper's state) rather than changes",
    }
    result = []
    for line in lines:
        if comment := comments.get(line.partition(":")[0]):
            result.append(f"# Check: {' '.join(comment.split())}.")
        result.append(line)
    return "\n".join(result) + "\n"


def with_proposal(problem: str, name: str, source: Source) -> str:
    """The message ends with the spec, so that all from `version:` on can be copied."""
    return (
        f"{problem}\nCheck the spec below and save it as spec.yaml. Then call "
        f'oxe_loader.register_dataset({name!r}, spec="spec.yaml"), or name the file under `spec` in a mixture.\n\n'
        f"{propose_spec(source)}"
    )


def _written(parts: Sequence[Columns]) -> Any:
    written = [{"zeros": part.width} if isinstance(part, Constant) else str(part) for part in parts]
    return written[0] if len(written) == 1 and isinstance(written[0], str) else written
