"""Ask a trained causal adapter for one reply, with transformers and peft alone.

python examples/use_adapter.py runs/parcels-online/adapter runs/parcels-online/episodes.jsonl

It continues the opening of the log's last episode. This suits a policy that generates; one that scores is defined only
over its listed actions.
"""

import json
import sys
from pathlib import Path
from typing import Any

import peft
import transformers


def reply(adapter: str, messages: list[dict[str, str]], tools: list[dict[str, Any]]) -> str:
    settings = json.loads(Path(adapter, "policy.json").read_text("utf-8"))["args"]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(adapter)  # it holds the template that was trained with
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(settings["model"]), adapter
    )
    if tools and "tools" not in tokenizer.chat_template:  # then training used this plain layout
        lines = ['To call a tool, reply with {"name": ..., "arguments": {...}}. The tools:']
        lines += [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
        system = [message["content"] for message in messages if message["role"] == "system"]
        messages = [{"role": "system", "content": "\n\n".join([*system, "\n".join(lines)])}, *messages[len(system) :]]
        messages = [
            {"role": "user", "content": f"Tool result: {m['content']}"} if m["role"] == "tool" else m for m in messages
        ]
    options = json.loads(settings.get("chat_template_kwargs", "{}")) | {"tools": tools or None}
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **options)
    ids = model.float().generate(**inputs, max_new_tokens=settings["max_new_tokens"], do_sample=False)
    return str(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    episode = json.loads(Path(sys.argv[2]).read_bytes().splitlines()[-1])
    opening = episode["messages"][: [message["role"] for message in episode["messages"]].index("assistant")]
    print(opening[-1]["content"], reply(sys.argv[1], opening, episode.get("tools", [])), sep="\n")
