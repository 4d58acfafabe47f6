"""What an exported model says about itself. It holds no paths, no cluster settings and no text from the data."""

import json
from typing import Any

from textkiln.config.run import ResolvedRun
from textkiln.objectives.base import Objective
from textkiln.training.record import versions


def provenance(run: ResolvedRun, step: int, tokens: int, checks: dict[str, float]) -> dict[str, Any]:
    return {
        "recipe": run.settings.recipe,
        "step": step,
        "tokens": tokens,
        "fingerprint": run.fingerprint,
        "fingerprinted": run.fingerprinted,
        "versions": versions(),
        "checks": checks,
    }


def model_card(objective: Objective, model: Any, facts: dict[str, Any]) -> str:
    run, auto_class = objective.run, objective.auto_class.__name__
    own_code = ", trust_remote_code=True" if getattr(model.config, "auto_map", None) else ""
    tokenizer = f"tokenizer = AutoTokenizer.from_pretrained(folder{own_code})"
    if objective.vocabulary.is_bare:
        tokenizer = "# There is no tokenizer: the ids are those of a fairseq dict.txt."
    return f"""---
library_name: transformers
tags: [textkiln, {facts["recipe"]}]
---

# {run.name}

A `{type(model).__name__}` with {model.num_parameters():,} parameters, trained with textkiln's
`{facts["recipe"]}` recipe for {facts["step"]:,} updates of {run.settings.batch_size:,} examples
({facts["tokens"]:,} tokens). Corpora: {", ".join(run.datasets)}.

```python
from transformers import {auto_class}{"" if objective.vocabulary.is_bare else ", AutoTokenizer"}

{tokenizer}
model = {auto_class}.from_pretrained(folder{own_code})
```

## What determines this model

Its fingerprint, `{facts["fingerprint"]}`, is the hash of these settings and digests.
Settings at their default are left out.

```json
{json.dumps(facts["fingerprinted"], indent=1, ensure_ascii=False)}
```

Exported with {", ".join(f"{package} {version}" for package, version in facts["versions"].items())}.
"""
