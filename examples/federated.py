"""Federated averaging of T5. Workers pull the global model, train it and publish their own.

One worker is killed in the second round, and rejoins under the same alias. The result is checked
against the same training in one process. This needs torch and transformers, and downloads t5-small;
with --tiny, it downloads only the configuration and the tokenizer.
"""

import copy
import multiprocessing
import sys
import threading

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, logging

import ctrlplane
import meshrdma
from meshrdma import weights

MODEL = "google-t5/t5-small"
TINY = {
    "d_model": 32,
    "d_ff": 64,
    "d_kv": 8,
    "num_heads": 4,
    "num_layers": 1,
    "num_decoder_layers": 1,
}
ROUNDS = 3
DATA = {  # Each worker has its own training example.
    "clinic": ("translate English to German: The doctor is in.", "Der Arzt ist da."),
    "library": ("translate English to French: The book is overdue.", "Le livre est en retard."),
}


def load(is_tiny):
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    if is_tiny:
        return AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(MODEL, **TINY)).eval()
    return AutoModelForSeq2SeqLM.from_pretrained(MODEL)


def train(model, tokenizer, alias):
    source, target = DATA[alias]
    batch = tokenizer(source, text_target=target, return_tensors="pt")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003)
    for _ in range(2):
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def average(model, states):
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter.copy_(sum(state[key] for state in states) / len(states))


def work(url, alias, is_tiny):
    model, tokenizer = load(is_tiny), AutoTokenizer.from_pretrained(MODEL)

    def one_round(command):
        weights.pull(agent, "global", into=model, version=command.args)
        loss = train(model, tokenizer, alias)
        if (alias, command.args, command.attempt) == ("clinic", 2, 1):
            agent.notify("coordinator", b"now would be a bad time")
            threading.Event().wait(300)
        weights.publish(agent, f"local/{alias}", model, version=command.args, keep=1).wait()
        return {"loss": round(loss, 3), "attempt": command.attempt}

    with meshrdma.start_peer_agent(url, alias, labels={"role": "worker"}) as agent:
        agent.on_command("round", one_round)
        agent.wait_stopped(timeout=900)


def coordinate(url, model, is_tiny):
    def start(alias):
        spawn = multiprocessing.get_context("spawn")
        workers[alias] = spawn.Process(target=work, args=(url, alias, is_tiny), daemon=True)
        workers[alias].start()

    workers = {}
    for alias in DATA:
        start(alias)
    with meshrdma.start_peer_agent(url, "coordinator") as agent, ctrlplane.Client(url) as client:
        aliases = agent.list_agents({"role": "worker"}, at_least=len(DATA), timeout=300)
        for number in range(1, ROUNDS + 1):
            weights.publish(agent, "global", model, version=number, keep=1).wait()
            jobs = {alias: client.submit("round", number, to=alias, retries=1) for alias in aliases}
            if number == 2:
                victim = agent.next_notification().wait(timeout=300).peer
                workers[victim].kill()
                start(victim)
            print(f"round {number}:", {alias: job.result(300) for alias, job in jobs.items()})
            pulls = [weights.pull(agent, f"local/{alias}", version=number) for alias in aliases]
            average(model, [pulled.state for pulled in pulls])
        for alias in aliases:
            client.drain(alias)
            workers[alias].join()


def main():
    is_tiny = "--tiny" in sys.argv
    model, tokenizer = load(is_tiny), AutoTokenizer.from_pretrained(MODEL)
    reference = copy.deepcopy(model)
    with ctrlplane.embedded() as ctrl:
        coordinate(ctrl.url, model, is_tiny)

    for _ in range(ROUNDS):
        copies = {alias: copy.deepcopy(reference) for alias in sorted(DATA)}
        for alias, local in copies.items():
            train(local, tokenizer, alias)
        average(reference, [local.state_dict() for local in copies.values()])
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    print(f"verified: {model.num_parameters():,} parameters equal those of one process")


if __name__ == "__main__":
    main()
