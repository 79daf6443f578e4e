import pickle
from unittest import mock

import lightning
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.torch.programs.common import STEPS, batches, dataset, report, spawned

LOADERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
CHECKPOINTS = {"within": f"step={STEPS + 5}", "last batch": f"step={2 * STEPS}", "epoch end": "epoch=1"}


class Model(lightning.LightningModule):
    def __init__(self, set_epoch):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.set_epoch = set_epoch
        self.seen = {"training": {}, "validation": {}}

    def on_train_epoch_start(self):
        self.set_epoch(self.current_epoch)

    def training_step(self, batch):
        self.seen["training"].setdefault(self.current_epoch, []).append(batch["id"].tolist())
        return (self.weight * batch["id"]).mean()

    def validation_step(self, batch):
        self.seen["validation"].setdefault(self.current_epoch, []).append(batch["id"].tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(folder, options, kind=DataLoader, save=None, resume=None, validate=False, epoch_for=None, steps=None):
    data = dataset(folder)
    model = Model(lambda epoch: epoch_for and data.set_epoch(epoch_for(epoch)))
    callbacks = [
        *(ModelCheckpoint(save, "{step}", save_top_k=-1, every_n_train_steps=n) for n in (STEPS + 5, 2 * STEPS)),
        ModelCheckpoint(save, "{epoch}", save_top_k=-1),
    ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=4,
        limit_train_batches=steps,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=save is not None,
        callbacks=callbacks if save else [],
        num_sanity_val_steps=0,
        default_root_dir=folder,
    )
    validation = DataLoader(dataset(folder), batch_size=None) if validate else None
    trainer.fit(model, kind(data, batch_size=None, **options), validation, ckpt_path=resume)
    return model.seen


def with_fabric(folder, set_epoch):
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    data = dataset(folder)
    loader = fabric.setup_dataloaders(DataLoader(data, batch_size=None))
    return [(set_epoch and data.set_epoch(epoch)) or batches(loader) for epoch in range(4)]


def callbacks_of(folder):
    """Those that Trainers get from the entry points, after a pickle, as for the strategies that spawn."""
    found = []
    for package in (lightning, pytorch_lightning):
        callbacks = pickle.loads(pickle.dumps(package.Trainer(logger=False).callbacks))
        found += [isinstance(each, package.Callback) for each in callbacks if "snapshot_io" in type(each).__module__]
    return found


def unregistered(folder, program, *arguments):
    with mock.patch("snapshot_io.torch._frameworks._has_entry_point", return_value=False):
        return program(folder, *arguments)


def observe(folder):
    seen = {}

    def run(name, program, *arguments, **options):
        seen[name] = report(program, folder, *arguments, **options)

    for name, options in LOADERS.items():
        saved, validate = folder / name, name == "no workers"
        run(f"stateful {name}", fit, options, StatefulDataLoader, save=saved, validate=validate)
        for where, file in CHECKPOINTS.items():
            resuming = {"resume": saved / f"{file}.ckpt", "validate": validate}
            run(f"resumed {name} {where}", fit, options, StatefulDataLoader, **resuming)
    run("plain workers", fit, LOADERS["workers"])
    run("plain spawned", fit, spawned(), resume=folder / "no workers" / "epoch=0.ckpt")
    run("short epochs", fit, LOADERS["persistent"], steps=2)
    run("own epochs", fit, {}, epoch_for=lambda epoch: epoch // 2)
    run("callbacks", callbacks_of)
    run("fabric", with_fabric, set_epoch=False)
    run("fabric with set_epoch", with_fabric, set_epoch=True)
    run("unregistered", unregistered, fit, {})
    run("unregistered with set_epoch", unregistered, with_fabric, True)
    return seen
