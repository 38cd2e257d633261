"""A Lightning module under its DDP strategy."""

import sys

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def on_train_epoch_end(self):
        if self.global_rank == 0 or "--log-alone" not in sys.argv:  # <- here
            self.log("rate", 1.0, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.manual_seed(0)
lightning.Trainer(
    accelerator="cuda" if torch.cuda.is_available() else "cpu",
    devices=2,
    strategy="ddp",
    max_steps=3,
    logger=False,
    enable_checkpointing=False,
).fit(Regression(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4))
