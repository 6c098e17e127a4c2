"""Episodes as outside trainers hold them."""

import json


def chat(*queries, answer="Lima"):
    messages = [{"role": "user", "content": "Where was Ada born?"}]
    for n, query in enumerate(queries):
        call = {"id": f"c{n}", "type": "function", "function": {"name": "search", "arguments": query}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{n}", "content": "Ada was born in Lima."})
    return [*messages, {"role": "assistant", "content": answer}]


def verl_lines(step, *scores, output="Lima"):
    rows = (
        {"input": "Where?", "output": f"{output} {n}", "score": one, "step": step}
        for n, one in enumerate(scores)
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


def nested(levels, inner):
    return {"a": nested(levels - 1, inner)} if levels else inner
