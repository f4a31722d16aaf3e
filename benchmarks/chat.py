"""Tune SmolLM2 on Banking77 at three sites, beside each site alone and a plain peft loop.

    python benchmarks/chat.py BANKING77 OUT [--rounds 3] [--trial]

BANKING77 is a folder with train.csv and test.csv. Each question is a chat that is answered by its
intent, and each site has 500 questions of its own third of the intents. All results go to
OUT/results.json, and a second start goes on where the first has stopped.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import peft
import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SITES = "a", "b", "c"
BATCH = 16


def write_chats(banking, out, per_site, test_size):
    def sample(file, size, intents=None):
        with (banking / file).open(encoding="utf-8", newline="") as lines:
            rows = [r for r in csv.DictReader(lines) if not intents or r["category"] in intents]
        return random.Random(0).sample(rows, size or len(rows))

    def write(path, rows):
        chats = ({"prompt": row["text"], "completion": row["category"]} for row in rows)
        path.write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))

    (out / "sites").mkdir(parents=True, exist_ok=True)
    intents = sorted({row["category"] for row in sample("train.csv", None)})
    for number, site in enumerate(SITES):
        write(out / f"sites/{site}.jsonl", sample("train.csv", per_site, intents[number::3]))
    write(out / "test.jsonl", sample("test.csv", test_size))


def read_chats(*paths):
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def fedloom(*arguments):
    command = [sys.executable, "-m", "fedloom", *map(str, arguments), "--threads", "1"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(output, flush=True)
    return output


def simulate(run, *flags):
    fedloom("simulate", "--pretrained", NAME, "--chat", "--workers", 1, "--out", run, *flags)
    return list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))


class Plain:
    """Training, scoring and generating with transformers and peft alone."""

    def __init__(self, adapter=None):
        torch.manual_seed(0)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(adapter or NAME)
        base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
        if adapter:
            self.model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)
        else:
            self.model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16))

    def prompt(self, text):
        messages = [{"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids

    def loss(self, chats):
        """Return the summed loss of the tokens in some chats' answers, and their number."""
        rows, labels = [], []
        for chat in chats:
            turns = {"user": chat["prompt"], "assistant": chat["completion"]}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            rows.append(torch.tensor(self.tokenizer.apply_chat_template(messages).input_ids))
            labels.append(rows[-1].clone())
            labels[-1][: len(self.prompt(chat["prompt"]))] = -100
        pad = torch.nn.utils.rnn.pad_sequence
        ids, labels = pad(rows, True), pad(labels, True, -100)[:, 1:]
        model = self.model.get_base_model()
        states = model.model(input_ids=ids).last_hidden_state[:, :-1]
        logits, labels = model.lm_head(states[labels >= 0]), labels[labels >= 0]
        return torch.nn.functional.cross_entropy(logits, labels, reduction="sum"), len(labels)

    def train(self, chats):
        """Take a step for each 16 chats, and return the mean loss of all their tokens."""
        parameters = [each for each in self.model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(parameters, lr=1e-3, weight_decay=0)
        total = count = 0
        for start in range(0, len(chats), BATCH):
            loss, tokens = self.loss(chats[start : start + BATCH])
            optimizer.zero_grad()
            (loss / tokens).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1)
            optimizer.step()
            total, count = total + loss.item(), count + tokens
        return total / count

    @torch.no_grad()
    def score(self, chats):
        chats = sorted(chats, key=lambda chat: len(chat["prompt"]))
        sums = [self.loss(chats[start : start + BATCH]) for start in range(0, len(chats), BATCH)]
        return sum(loss.item() for loss, _ in sums) / sum(tokens for _, tokens in sums)

    def answer(self, text, limit):
        ids = torch.tensor([self.prompt(text)])
        mask = torch.ones_like(ids)
        output = self.model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=limit)
        return self.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("banking", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trial", action="store_true", help="Only check that the script runs.")
    arguments = parser.parse_args()
    out, rounds, is_trial = arguments.out, arguments.rounds, arguments.trial
    torch.set_num_threads(1)
    write_chats(arguments.banking, out, *((6, 4) if is_trial else (500, 300)))
    test, results_file = out / "test.jsonl", out / "results.json"
    results = json.loads(results_file.read_text()) if results_file.exists() else {}

    def together():
        flags = "--dataset", out / "sites", "--test-data", test, "--eval-every", rounds
        rows = simulate(out / "together", *flags, "--rounds", rounds)
        files = (out / "together").rglob("*")
        return {
            "untuned_loss": float(rows[0]["test_loss"]),
            "test_loss": float(rows[-1]["test_loss"]),
            "folder_bytes": sum(file.stat().st_size for file in files if file.is_file()),
            "update_bytes": int(rows[-1]["bytes_up"]) // len(SITES),
        }

    def export():
        fedloom("export", out / "together", "--format", "peft", "--out", out / "adapter")
        chats = read_chats(test)[: 1 if is_trial else 20]
        prompts = [f"{chat['prompt'].strip()} " for chat in chats]  # The space marks a text.
        rows = fedloom("predict", out / "together", *prompts, "--json", "--max-tokens", 16)
        answers = [row["prediction"] for row in json.loads(rows)]
        plain = Plain(out / "adapter")
        plain.model.eval()
        same = [plain.answer(p.strip(), 16) == a for p, a in zip(prompts, answers, strict=True)]
        return {"prompts": len(same), "same_text": sum(same), "answers": answers}

    def alone(site):
        flags = "--dataset", out / f"sites/{site}.jsonl", "--clients", 1, "--holdout", 0
        simulate(out / site, *flags, "--min-samples", 5, "--rounds", rounds, "--no-report")
        scores = json.loads(fedloom("evaluate", out / site, "--test-data", test, "--json"))
        return {"test_loss": scores["loss"]}

    def pooled():
        """Train on as many chats as the three sites do together."""
        chats = read_chats(*sorted((out / "sites").iterdir()))
        epochs = [
            chat for n in range(rounds) for chat in random.Random(n).sample(chats, len(chats))
        ]
        plain = Plain()
        plain.train(epochs[: 4 if is_trial else len(SITES) * rounds * 10 * BATCH])
        return {"test_loss": plain.score(read_chats(test))}

    def same_batches():
        """Compare one round of three steps at one site, from the same initial adapter."""
        run, file = out / "one", out / "sites/a.jsonl"
        flags = "--dataset", file, "--clients", 1, "--min-samples", 5, "--holdout", 0
        steps = "--rounds", 1, "--local-steps", 3, "--no-shuffle", "--keep-every", 1
        rows = simulate(run, *flags, *steps, "--no-report")
        fedloom("export", run, "--round", 0, "--format", "peft", "--out", out / "initial")
        loss = Plain(out / "initial").train(read_chats(file)[: 3 * BATCH])
        return {"train_loss": float(rows[-1]["train_loss"]), "plain_train_loss": loss}

    compared = SITES[:1] if is_trial else SITES
    parts = {"together": together, "export": export, "same batches": same_batches}
    parts |= {f"{site} alone": lambda site=site: alone(site) for site in compared}
    for name, part in (parts | {"pooled": pooled}).items():
        if name not in results:
            began = time.monotonic()
            results[name] = part() | {"seconds": round(time.monotonic() - began)}
            results_file.write_text(json.dumps(results, indent=2))
        print(name, results[name], flush=True)


if __name__ == "__main__":
    main()
