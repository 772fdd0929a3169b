"""The peers of bench/finetune.mjs. It answers each line of JSON with one."""

import json
import sys
import time

import peft
import torch
import transformers
from safetensors.torch import load_file

DEVICE = sys.argv[1].replace("hip", "cuda")
ON_GPU = DEVICE != "cpu"


def second_round(work):
    for _ in range(2):
        start = time.perf_counter()
        work()
        if ON_GPU:
            torch.cuda.synchronize()
    return time.perf_counter() - start


def tune(config, rank, lengths, batch):
    """Each batch is padded to its longest row, and the loss is on the second half of each row."""
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16)
    model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4, fused=True)

    def epoch():
        for rows in torch.tensor(lengths)[torch.randperm(len(lengths))].split(batch):
            places, ends = torch.arange(rows.max(), device=DEVICE), rows.to(DEVICE)[:, None]
            ids, mask = (places % 26).repeat(len(rows), 1), places < ends
            labels = ids.where(mask & (places > ends // 2), -100)
            with torch.autocast(torch.device(DEVICE).type, torch.bfloat16):
                loss = model(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1)
            optimizer.step()
            optimizer.zero_grad()

    return dict(seconds=second_round(epoch), bytes=torch.cuda.max_memory_allocated() if ON_GPU else 0)


def load(path):
    return dict(seconds=second_round(lambda: load_file(path, device=DEVICE)))


print(json.dumps(f"transformers {transformers.__version__}, peft {peft.__version__}"), flush=True)
for line in sys.stdin:
    request = json.loads(line)
    answer = (load if "path" in request else tune)(**request)
    if ON_GPU:
        torch.cuda.empty_cache()
    print(json.dumps(answer), flush=True)
