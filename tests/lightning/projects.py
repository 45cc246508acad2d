"""Lightning projects of several kinds. Each gets the package, and returns a module and Trainer options."""

import datasets
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.oracles.plain import seeded


def table(count, seed=1):
    x = torch.randn(count, 5, generator=seeded(seed))
    return TensorDataset(x, (x[:, 0] > 0).long() + (x[:, 1] > 0))


def classifier(pl):
    """It has torchmetrics, BatchNorm, accumulation, clipping, a one-cycle rate and early stopping."""

    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(
                nn.Linear(5, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3)
            )
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
            self.f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, _):
            logits = self(batch[0])
            loss = F.cross_entropy(logits, batch[1], weight=logits.new_tensor([1, 2, 3]))
            self.accuracy(logits, batch[1])
            self.log("accuracy", self.accuracy)
            self.log("loss", loss, on_epoch=True)
            return loss

        def validation_step(self, batch, _):
            logits = self(batch[0])
            self.f1.update(logits, batch[1])
            self.log_dict({"score": F.cross_entropy(logits, batch[1]), "f1": self.f1})
            self.log("hits", (logits.argmax(1) == batch[1]).sum(), reduce_fx="sum")
            self.log("by batch", logits.mean(), batch_size=1)

        test_step = validation_step

        def predict_step(self, batch):
            return self(batch[0])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            rate = torch.optim.lr_scheduler.OneCycleLR(
                optimizer, 0.05, self.trainer.estimated_stepping_batches
            )
            return [optimizer], [{"scheduler": rate, "interval": "step"}]

        def train_dataloader(self):
            return DataLoader(table(58), 8, shuffle=True)

        def val_dataloader(self):
            return DataLoader(table(25, 2), batch_size=8)

        test_dataloader = predict_dataloader = val_dataloader

    stop = pl.callbacks.EarlyStopping("score", min_delta=10, patience=2)
    return Classifier(), {
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.3,
        "max_epochs": 6,
        "callbacks": [stop],
    }


def adversarial(pl):
    """A GAN with manual optimization, whose noise comes with the data."""

    class Gan(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2))
            self.critic = nn.Sequential(nn.Linear(2, 6), nn.LeakyReLU(), nn.Linear(6, 1))

        def training_step(self, batch):
            (real, noise), (for_generator, for_critic) = batch[0].split([2, 3], 1), self.optimizers()
            self.toggle_optimizer(for_generator)
            loss = F.softplus(-self.critic(fake := self.generator(noise))).mean()
            self.log("generator", loss)
            self.take_step(for_generator, loss)
            self.toggle_optimizer(for_critic)
            loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean()
            self.take_step(for_critic, loss)
            self.log("critic", loss)

        def take_step(self, optimizer, loss):
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.Adam(own.parameters(), 0.01) for own in (self.generator, self.critic)]

        def train_dataloader(self):
            return DataLoader(table(37), 7, shuffle=True)

    return Gan(), {"max_epochs": 3}


def language_model(pl):
    """It reads a shuffled stream of padded texts, and validates in the middle of each pass."""

    def loader(count, seed):
        texts = [
            torch.randint(1, 11, (2 + number % 6,), generator=seeded(seed + number)).tolist()
            for number in range(count)
        ]
        stream = (
            datasets.Dataset.from_dict({"ids": texts}).to_iterable_dataset(2).shuffle(seed=1, buffer_size=8)
        )
        return DataLoader(
            stream,
            5,
            collate_fn=lambda rows: nn.utils.rnn.pad_sequence(
                [torch.tensor(row["ids"]) for row in rows], True
            ),
        )

    class LanguageModel(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.embedding, self.rnn, self.head = (
                nn.Embedding(11, 4),
                nn.GRU(4, 6, batch_first=True),
                nn.Linear(6, 11),
            )

        def loss_of(self, ids):
            logits = self.head(self.rnn(self.embedding(ids[:, :-1]))[0])
            return F.cross_entropy(logits.transpose(1, 2), ids[:, 1:], ignore_index=0)

        def training_step(self, ids):
            self.log("perplexity", (loss := self.loss_of(ids)).exp())
            return loss

        def validation_step(self, ids):
            self.log("score", self.loss_of(ids), batch_size=(ids[:, 1:] > 0).sum())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.3, momentum=0.9)

        def train_dataloader(self):
            return loader(41, 0)

        def val_dataloader(self):
            return loader(11, 100)

    return LanguageModel(), {"max_epochs": 3, "val_check_interval": 4}


def autoencoder(pl):
    """It has two summed terms, a rate that follows the validation, and epochs that are cut short."""

    class Autoencoder(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Linear(5, 3), nn.Linear(3, 5)

        def training_step(self, batch):
            code = self.encoder(batch[0])
            error = F.mse_loss(self.decoder(code), batch[0], reduction="sum")
            self.log("error", error)
            return (error + 0.1 * code.square().sum()) / batch[0].size(0)

        def validation_step(self, batch, _, dataloader_idx):
            self.log("score", F.l1_loss(self.decoder(self.encoder(batch[0])), batch[0]).item())

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.02)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            return {
                "optimizer": optimizer,
                "lr_scheduler": {"scheduler": plateau, "monitor": "score/dataloader_idx_1"},
            }

        def train_dataloader(self):
            return DataLoader(table(50), 7, shuffle=True)

        def val_dataloader(self):
            return [DataLoader(table(9, 2), 4), DataLoader(table(13, 3), 6)]

    return Autoencoder(), {"max_epochs": 4, "limit_train_batches": 5}


def semi_supervised(pl):
    """It has two loaders for training, a contrastive term, and a score over all outputs of a validation."""

    class SemiSupervised(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.outputs = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3)), []

        def training_step(self, batch):
            (x, y), (others, _) = batch["labelled"], batch["unlabelled"]
            codes = self.all_gather(self.net(others), sync_grads=True)
            return F.cross_entropy(self.net(x), y) + 0.1 * (codes @ codes.T).logsumexp(1).mean()

        def validation_step(self, batch):
            self.outputs.append(self.net(batch[0])[:, 0])

        def on_validation_epoch_end(self):
            self.log("score", self.all_gather(torch.cat(self.outputs)).median())
            self.outputs.clear()

        def configure_optimizers(self):
            return torch.optim.RMSprop(self.parameters(), 0.01)

        def train_dataloader(self):
            return {
                "labelled": DataLoader(table(17), 5, shuffle=True),
                "unlabelled": DataLoader(table(47, 3), 8, shuffle=True),
            }

        def val_dataloader(self):
            return DataLoader(table(21, 2), 5)

    return SemiSupervised(), {"max_epochs": 3}


ALL = [classifier, adversarial, language_model, autoencoder, semi_supervised]
