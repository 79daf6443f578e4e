import copy
import multiprocessing
from operator import itemgetter

import numpy as np
import torch
from accelerate import Accelerator, DataLoaderConfiguration, PartialState
from accelerate.utils import broadcast_object_list
from torch.utils.data import ChainDataset, DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

import snapshot_io as sio
from snapshot_io.torch import collate
from tests.torch.programs.common import ONE_PROCESS, TRAINERS, batches, dataset, report, spawned, state_after, text_of

ONE_BATCH = {"batch_size": 1, "collate_fn": itemgetter(0)}
MODES = {"dispatch": None, "shard": False}


def prepare(data, dispatch=None, stateful=False, split=False, **options):
    settings = DataLoaderConfiguration(dispatch_batches=dispatch, use_stateful_dataloader=stateful, split_batches=split)
    defaults = ONE_BATCH if dispatch is False or split else {"batch_size": None}
    return Accelerator(cpu=True, dataloader_config=settings).prepare(DataLoader(data, **defaults | options))


def epochs(folder, count=3, data_options=(), **options):
    loader = prepare(dataset(folder, **dict(data_options)), **options)
    return {"epochs": [batches(loader) for _ in range(count)], "len": len(loader)}


def chosen_epoch(folder, on_loader, **options):
    data = dataset(folder)
    loader = prepare(data, **options)
    (loader if on_loader else data).set_epoch(1)
    return [batches(loader), batches(loader)]


def chosen_before_prepare(folder):
    """The workers that `prepare` starts read ahead in the chosen epoch."""
    has_read = multiprocessing.Event()
    data = dataset(folder, transform=lambda element, rng: has_read.set() or element)
    data.set_epoch(1)
    loader = prepare(data, stateful=True, num_workers=2)
    has_read.wait()
    return batches(loader)


def loaded_state(folder, skip=0, **options):
    data = dataset(folder)
    loader = prepare(data, **options)
    data.load_state_dict(state_after(folder, epoch=1, steps=5))
    first = Accelerator(cpu=True).skip_first_batches(loader, skip) if skip else loader
    return [batches(first), batches(loader)]


def skipped(folder, epoch=1, **options):
    loader = prepare(dataset(folder), **options)
    if epoch is not None:
        loader.set_epoch(epoch)
    return batches(Accelerator(cpu=True).skip_first_batches(loader, 5))


def skipped_and_stateful(folder):
    saving, loader = (prepare(dataset(folder), dispatch=False, stateful=True) for _ in range(2))
    batches(saving), batches(saving, 5)
    loader.load_state_dict(saving.state_dict())
    loader.set_epoch(1)
    return [batches(Accelerator(cpu=True).skip_first_batches(loader, 5)), batches(loader)]


def left_early(folder, **options):
    loader = prepare(dataset(folder), **options)
    return [batches(loader, 11) for _ in range(3)]


def chosen_again(folder, **options):
    """A loader that was left early still counts as active, and its own calls of set_epoch look like these."""
    loader = prepare(dataset(folder), **options)
    return [loader.set_epoch(epoch) or batches(loader, 11) for epoch in (0, 0, 1, 1)] + [batches(loader, 11)]


def looked_at_state(folder):
    data = dataset(folder)
    loader = prepare(data, dispatch=False)
    data.load_state_dict(state_after(folder, epoch=1, steps=5))
    next(iter(loader))
    return batches(loader)


class Hiding(IterableDataset):
    def __init__(self, data):
        self.read = lambda: iter(data)

    def __iter__(self):
        return self.read()


def wrapped(folder, wrap, dispatch=None, **options):
    return batches(prepare(wrap(dataset(folder, **options)), dispatch))


def length_first(folder, dispatch=None, drop_last=False, **options):
    loader = prepare(dataset(folder, **options), dispatch, drop_last=drop_last)
    return {"len": len(loader), "epochs": [batches(loader) for _ in range(3)]}


def plain_between(folder, steps=None, between=lambda loader: None, **options):
    """Three passes over one dataset, of which the second is a plain loader's."""
    data = dataset(folder)
    loader, plain = prepare(data, **options), DataLoader(data, batch_size=None, num_workers=options["num_workers"])
    first = batches(loader, steps)
    between(loader)
    return [first, batches(plain), batches(loader)]


def beside_another(folder):
    """A loader that is left out, in the middle of a pass over a prepared one."""
    for _ in prepare(dataset(folder)):
        return left_out(folder)


def looked_at(folder, **options):
    loader = prepare(dataset(folder), dispatch=False, **options)
    loader.rng_types = None  # Or else the first process would wait for the other, to share its seeds.
    if PartialState().is_main_process:
        next(iter(loader))
    return batches(loader)


def from_other_ranks(folder):
    """A state whose lanes end in short batches once one process reads for all."""
    saving = StatefulDataLoader(dataset(folder, 3, rank=0, world_size=1), batch_size=None, num_workers=2)
    seen, data = batches(saving, 5), dataset(folder)
    data.load_state_dict(saving.state_dict())
    return {"seen": seen, "rest": batches(prepare(data, num_workers=2))}


def counted_from_zero(folder):
    data = dataset(folder)
    loader = prepare(data)
    data.load_state_dict(state_after(folder, epoch=3, steps=5))
    loader.set_epoch(0)


def state_of_dispatcher(folder):
    loader = prepare(dataset(folder), stateful=True)
    batches(loader, 3)
    (state,) = broadcast_object_list([copy.deepcopy(loader.state_dict())])
    dataset(folder).load_state_dict(state)


def stateful(folder, steps, epoch=None, **options):
    """The two passes after a state that was saved in epoch 1."""
    loader = prepare(dataset(folder), stateful=True, **options)
    batches(loader), batches(loader, steps)
    (state,) = broadcast_object_list([copy.deepcopy(loader.state_dict())])
    loader = prepare(dataset(folder), stateful=True, **options)
    loader.load_state_dict(state)
    if epoch is not None:
        loader.set_epoch(epoch)
    return [batches(loader), batches(loader)]


def own_state(folder, steps, **options):
    data = dataset(folder)
    loader = prepare(data, **options)
    batches(loader, steps)
    data.state_dict()


def left_out(folder, **options):
    Accelerator(cpu=True)
    return batches(DataLoader(dataset(folder, **options), batch_size=None))


def texts(folder, prepared=True, **options):
    data = dataset(folder, name="texts")
    loader = prepare(data, **options) if prepared else DataLoader(data, batch_size=None)
    return [[batch["id"].tolist(), batch["text"], batch["tokens"].to_list()] for batch in loader]


def to_fixed_length(element, rng):
    return {"id": element["id"], "tokens": np.resize(element["tokens"], 5)}


def padded_batch(batches):
    (batch,) = batches
    return {"id": batch["id"], "text": batch["text"], "tokens": batch["tokens"].to_padded(-1)}


def padded_elements(elements):
    return padded_batch([collate(elements, hints={"tokens": sio.TensorSpec((None,), "int64")})])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []

    def forward(self, id, text=None, tokens=None):
        if text is not None:
            rows = [row[row >= 0].tolist() for row in tokens]
            got = [{"id": i, "text": t, "tokens": r} for i, t, r in zip(id.tolist(), text, rows, strict=True)]
            assert got == [text_of(number) for number in id.tolist()]
        self.seen[-1].append(id.tolist())
        return {"loss": (self.weight * id).mean()}


class MarkEpochs(TrainerCallback):
    def on_epoch_begin(self, *arguments, model, **options):
        model.seen.append([])


def trained(folder, name, dispatch=None, workers=0, resume=None, state=None, collator=None, **options):
    arguments = TrainingArguments(
        folder / name,
        use_cpu=True,
        ddp_backend="gloo" if PartialState().num_processes > 1 else None,
        report_to=[],
        disable_tqdm=True,
        num_train_epochs=3,
        save_steps=18,
        per_device_train_batch_size=2 if collator is padded_elements else 1,
        dataloader_num_workers=workers,
        accelerator_config={"dispatch_batches": dispatch},
    )
    model = Model()
    size = None if collator is padded_elements else 4
    told = {"dispatch_batches": True} if dispatch is None else {}
    data = dataset(folder, size, "texts" if collator else "data", **told | options)
    if state is not None:
        data.load_state_dict(state)
    collator = collator or itemgetter(0)
    trainer = Trainer(model, arguments, data_collator=collator, train_dataset=data, callbacks=[MarkEpochs])
    trainer.train(resume_from_checkpoint=resume and str(folder / name / resume))
    PartialState().wait_for_everyone()
    return model.seen


def on_any_processes(run):
    for mode, dispatch in MODES.items():
        run(f"stateful next epoch {mode}", stateful, steps=None, epoch=2, dispatch=dispatch)
    run("own state within", own_state, 5)
    run("own state of stateful", own_state, 5, stateful=True)
    run("own state after", own_state, None)
    run("looked at state", looked_at_state)
    run("skipped twice", loaded_state, skip=2)
    run("skipped in no epoch", skipped, epoch=None)
    run("counted from zero", counted_from_zero)
    run("other ranks", epochs, data_options={"rank": 0, "world_size": 3})
    run("odd split", epochs, split=True, data_options={"batch_size": 3})
    run("shard of no batch size", epochs, dispatch=False, batch_size=None, collate_fn=None)
    run("batches of batches", epochs, count=1, batch_size=2, num_workers=2)


def with_stateful_loaders(run, mode, workers):
    name, options = f"{mode} {workers}", {"dispatch": MODES[mode], "num_workers": workers}
    run(f"stateful within {name}", stateful, steps=5, **options)
    run(f"stateful after {name}", stateful, steps=None, **options)
    run(f"stateful with epoch {name}", stateful, steps=5, epoch=1, **options)
    if mode == "shard" or PartialState().num_processes == 1:
        run(f"stateful set_epoch {name}", chosen_epoch, on_loader=False, stateful=True, **options)
        run(f"stateful loaded {name}", loaded_state, stateful=True, **options)


def on_one_process(run):
    for mode, workers in ONE_PROCESS:
        with_stateful_loaders(run, mode, workers)
    run("chosen before prepare", chosen_before_prepare)
    run("stateful same epoch", stateful, steps=None, epoch=1, dispatch=False)


def in_each_mode(run):
    # Without workers, a pass takes no time. So they are tried only where the epoch or a state has to reach them.
    for mode, dispatch in MODES.items():
        run(f"loader.set_epoch {mode} 0", chosen_epoch, on_loader=True, dispatch=dispatch)
        run(f"dataset.set_epoch {mode} 0", chosen_epoch, on_loader=False, dispatch=dispatch)
        run(f"skipped {mode} 0", skipped, dispatch=dispatch)
        run(f"chosen again {mode}", chosen_again, dispatch=dispatch)
        run(f"length first {mode}", length_first, dispatch)
        run(f"told {mode}", length_first, dispatch, dispatch_batches=dispatch is None)
        run(f"plain between {mode}", plain_between, dispatch=dispatch, num_workers=0)
        for workers in (0, 2):
            name, options = f"{mode} {workers}", {"dispatch": dispatch, "num_workers": workers}
            run(f"epochs {name}", epochs, **options)
            run(f"plain after break {name}", plain_between, 11, **options)
            run(f"left early {name}", left_early, **options)
            run(f"loaded {name}", loaded_state, **options)
            with_stateful_loaders(run, mode, workers)


def with_the_trainer(run, folder):
    for mode, workers in TRAINERS:
        name = f"{mode} {workers}"
        run(f"trainer {name}", trained, name, MODES[mode], workers)
        run(f"trainer resumed {name}", trained, name, MODES[mode], workers, resume="checkpoint-18")
    run("trainer loaded", trained, "loaded", state=state_after(folder, epoch=1, steps=5))
    run("trainer untold", trained, "untold", dispatch_batches=None)
    for name, collator in [("batches", padded_batch), ("elements", padded_elements)]:
        run(f"trainer of {name}", trained, name, False, collator=collator)
        run(f"trainer of {name} resumed", trained, name, False, collator=collator, resume="checkpoint-18")


def on_two_processes(run, rank):
    run("spawned shard", epochs, dispatch=False, **spawned())
    run("told otherwise", epochs, data_options={"dispatch_batches": False})
    run("told and left out", left_out, dispatch_batches=True)
    run("told another rank", epochs, dispatch=False, data_options={"rank": 1 - rank, "world_size": 2})
    run("shard of several batches", epochs, dispatch=False, batch_size=2)
    run("left out", left_out)
    run("beside another", beside_another)
    run("given ranks", epochs, data_options={"rank": rank, "world_size": 2})
    run("split", epochs, split=True)
    run("skipped and stateful", skipped_and_stateful)
    for workers in (0, 2):
        run(f"looked at {workers}", looked_at, num_workers=workers)
    run("from other ranks", from_other_ranks)
    run("state of dispatcher", state_of_dispatcher)
    run("texts left out", texts, prepared=False)
    run("texts shard", texts, dispatch=False)
    run("texts dispatch", texts)
    run("texts padded for dispatch", epochs, data_options={"name": "texts", "transform": to_fixed_length})
    for name, size in [("elements from workers", 2), ("even elements from workers", 5)]:
        run(name, epochs, count=1, data_options={"batch_size": None}, batch_size=size, num_workers=2)
    run("plain after length", plain_between, between=len, num_workers=0)
    run("plain after set_epoch", plain_between, 11, lambda loader: loader.set_epoch(1), num_workers=0)
    run("chained", wrapped, lambda data: ChainDataset([data]), dispatch_batches=True)
    run("chained untold", wrapped, lambda data: ChainDataset([data]), False)
    run("chained shard", wrapped, lambda data: ChainDataset([data]), False, dispatch_batches=False)
    run("hidden", wrapped, Hiding, dispatch_batches=True)
    run("hidden untold", wrapped, Hiding, False)
    run("drop_last", length_first, False, drop_last=True)


def observe(folder):
    state, seen = PartialState(cpu=True), {}

    def run(name, program, *arguments, **options):
        seen[name] = report(program, folder, *arguments, **options)

    on_any_processes(run)
    if state.num_processes == 1:
        on_one_process(run)
    else:
        in_each_mode(run)
        with_the_trainer(run, folder)
        on_two_processes(run, state.process_index)
    return seen
