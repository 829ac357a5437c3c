"""Plain PyTorch implementations of the methods. SupCon-MPL runs the same passes as the authors' release.

"plain" is float32 and eager. "tuned" adds autocast where the hardware has it, channels_last, fused Adam and cuDNN's
autotuner. "compiled" adds `torch.compile`, with its CUDA graphs on a GPU. All get a PIL loader on every core, with
pinned uint8 batches, and train the same weights as the toolkit.
On several ranks they use DDP, with 16-bit gradients except for "plain". Their SupCon loss sees only one rank's images.
"""

import io
import time
import warnings
from collections.abc import Iterator
from itertools import repeat

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms as T

from faceshards.shardset import ShardSet
from supcon_mpl.config.schema import Config, ModelConfig
from supcon_mpl.engine.kernels.attention import use_plain_attention
from supcon_mpl.models.tuning import prepare_tuning
from supcon_mpl.training.networks import create_model_spec


class PilFaceDataset(Dataset):
    def __init__(self, shards: ShardSet, image_size: int, augmented: int, plain_view: bool) -> None:
        self.shards, self.rows = shards, np.flatnonzero(shards.samples["split"] == 0)
        view = T.Compose([T.RandomResizedCrop(image_size, (0.5, 1)), T.RandomHorizontalFlip(), T.RandAugment(2, 9)])
        self.views = [view] * augmented + ([T.Resize(image_size)] if plain_view else [])
        self.size = image_size

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        row = self.rows[index]
        face = Image.open(io.BytesIO(self.shards.read_jpeg(row)))
        face.draft("RGB", (self.size * 5 // 4,) * 2)  # libjpeg downscales while decoding
        views = torch.stack([T.functional.pil_to_tensor(view(face)) for view in self.views])
        return views, int(self.shards.samples["label"][row])


def create_infinite_loader(
    faces: PilFaceDataset, batch_size: int, worker_count: int, pin_memory: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    sampler = RandomSampler(faces, replacement=True, num_samples=10**9)
    return iter(DataLoader(faces, batch_size, sampler=sampler, num_workers=worker_count, pin_memory=pin_memory))


warnings.filterwarnings("ignore", "`broadcast_buffers`")  # its successor is missing from torch 2.11


def wrap_ddp(module: nn.Module, compress: bool) -> nn.Module:
    if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
        return module
    parallel = DistributedDataParallel(module, broadcast_buffers=False, gradient_as_bucket_view=True)
    if compress:
        parallel.register_comm_hook(None, fp16_compress_hook)
    return parallel


class BaselineNetwork(nn.Module):
    def __init__(
        self,
        model: ModelConfig,
        fused: bool,
        compiled: bool,
        plain_attention: bool,
        device: torch.device,
        outputs: int = 128,
    ) -> None:
        """Build the network. With `outputs=2`, a classifier replaces SupCon's projection on top of the encoder."""
        super().__init__()
        detector = create_model_spec(model).build()
        prepare_tuning(detector, model)
        if plain_attention:
            use_plain_attention(detector)  # a public timm option, so the baseline gets it too
        self.encoder = detector.encoder if model.readouts else detector.encoder.get_submodule("backbone")
        width = detector.classifier.width
        self.projection = nn.Linear(width, 2) if outputs == 2 else nn.Sequential(*detector.projection)
        self.classifier = nn.Linear(width, 2)
        self.to(device, memory_format=torch.channels_last if fused else torch.contiguous_format)
        if compiled:
            self.encoder.compile(dynamic=False, mode="reduce-overhead" if device.type == "cuda" else "default")
        self.contrastive = wrap_ddp(nn.Sequential(self.encoder, self.projection), compress=fused)
        self.ddp_classifier = wrap_ddp(self.classifier, compress=False)
        self.encoder_adam = torch.optim.Adam(self.contrastive.parameters(), 1e-4, fused=fused or None)
        self.classifier_adam = torch.optim.Adam(self.classifier.parameters(), 1e-4, fused=fused or None)


def compute_supcon_loss(projected: Tensor, labels: Tensor) -> Tensor:
    embeddings, labels = F.normalize(projected.float(), dim=1), labels.repeat(2)
    diagonal = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    log_p = (embeddings @ embeddings.T / 0.1).masked_fill(diagonal, -1e9).log_softmax(1)
    positive = (labels[:, None] == labels) & ~diagonal
    return -((log_p * positive).sum(1) / positive.sum(1)).mean()


class BaselineTrainer:
    def __init__(
        self,
        shards: ShardSet,
        config: Config,
        core_count: int,
        tuned: bool = True,
        autocast: bool = True,
        compiled: bool = False,
        loader: bool = True,
        minimal_passes: bool = False,
    ) -> None:
        """Build the loaders and networks. The batch sizes in `config` are per rank."""
        image_size, labeled, unlabeled = config.model.size, config.batch.labeled, config.batch.unlabeled
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        on_gpu, self.tuned, self.wait_seconds = self.device.type == "cuda", tuned, 0.0
        if on_gpu:
            half_dtype = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16
        else:
            half_dtype = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else None
        self.autocast_dtype = half_dtype if tuned and autocast else None
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.autocast_dtype == torch.float16)
        torch.backends.cudnn.benchmark = tuned
        self.minimal_passes, self.shards, self.image_size, self.core_count = (
            minimal_passes,
            shards,
            image_size,
            core_count,
        )
        plain_attention = self.autocast_dtype is not None and not on_gpu
        self.method = config.method.name
        if self.method == "supcon-mpl":
            self.batch_iterators = [
                create_infinite_loader(
                    PilFaceDataset(shards, image_size, 2, plain_view=True), labeled, max(1, core_count // 5), on_gpu
                ),
                create_infinite_loader(
                    PilFaceDataset(shards, image_size, 2, plain_view=False),
                    unlabeled,
                    max(1, core_count - core_count // 5 - 1),
                    on_gpu,
                ),
            ]
            self.teacher = BaselineNetwork(config.model, tuned, compiled, plain_attention, self.device)
        else:
            faces = PilFaceDataset(shards, image_size, 2 if self.method == "supcon" else 1, plain_view=False)
            self.batch_iterators = [create_infinite_loader(faces, labeled + unlabeled, max(1, core_count - 1), on_gpu)]
        if not loader:
            self.batch_iterators = [repeat(next(iterator)) for iterator in self.batch_iterators]
        self.student = BaselineNetwork(
            config.model, tuned, compiled, plain_attention, self.device, 2 if self.method == "supervised" else 128
        )
        self.features: list[Tensor] = []
        if self.method == "supcon":
            self.student.projection.register_forward_pre_hook(lambda _, inputs: self.features.append(inputs[0]))

    def encode_images(self, network: BaselineNetwork, images: Tensor, train: bool = False) -> Tensor:
        if network.training != train:
            network.train(train)
        with (
            torch.set_grad_enabled(train),
            torch.autocast(self.device.type, self.autocast_dtype, self.autocast_dtype is not None),
        ):
            return network.contrastive(images) if train else network.encoder(images).to(torch.float32, copy=True)

    def prepare_images(self, views: Tensor) -> Tensor:
        images = views.to(self.device, non_blocking=True).transpose(0, 1).flatten(0, 1) / 127.5 - 1
        return images.contiguous(memory_format=torch.channels_last if self.tuned else torch.contiguous_format)

    def step_optimizer(self, optimizer: torch.optim.Adam, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(optimizer)

    def train_step(self) -> None:
        start = time.perf_counter()
        batches = list(map(next, self.batch_iterators))
        self.wait_seconds += time.perf_counter() - start
        torch.compiler.cudagraph_mark_step_begin()
        if self.method == "supcon-mpl":
            self.step_with_teacher(*batches[0], batches[1][0])
        else:
            self.step_on_labels(*batches[0])
        self.scaler.update()

    def step_on_labels(self, views: Tensor, labels: Tensor) -> None:
        network, labels = self.student, labels.to(self.device, non_blocking=True)
        outputs = self.encode_images(network, self.prepare_images(views), train=True)
        if self.method == "supervised":
            self.step_optimizer(network.encoder_adam, F.cross_entropy(outputs.float(), labels))
            return
        logits = network.ddp_classifier(self.features.pop().detach().to(torch.float32, copy=True))
        self.step_optimizer(network.encoder_adam, compute_supcon_loss(outputs, labels))
        self.step_optimizer(network.classifier_adam, F.cross_entropy(logits, labels.repeat(2)))

    def step_with_teacher(self, labeled: Tensor, labels: Tensor, unlabeled: Tensor) -> None:
        teacher, student, count = self.teacher, self.student, len(labels)
        labels, unlabeled = labels.to(self.device, non_blocking=True), self.prepare_images(unlabeled)
        views, plain = self.prepare_images(labeled).split(2 * count)

        teacher_inputs = unlabeled.chunk(2)[0] if self.minimal_passes else unlabeled
        logits = teacher.ddp_classifier(self.encode_images(teacher, torch.cat([plain, teacher_inputs])))
        first_logits, second_logits = [logits[count:]] * 2 if self.minimal_passes else logits[count:].chunk(2)
        loss_before = F.cross_entropy(student.classifier(self.encode_images(student, plain)), labels).detach()
        self.step_optimizer(
            student.encoder_adam,
            compute_supcon_loss(self.encode_images(student, unlabeled, train=True), first_logits.argmax(1)),
        )
        features = self.encode_images(student, plain)
        self.step_optimizer(student.classifier_adam, F.cross_entropy(student.ddp_classifier(features), labels))
        features = features if self.minimal_passes else self.encode_images(student, plain)
        loss_after = F.cross_entropy(student.classifier(features), labels).detach()
        self.step_optimizer(
            teacher.encoder_adam, compute_supcon_loss(self.encode_images(teacher, views, train=True), labels)
        )
        feedback = (loss_before - loss_after) * F.cross_entropy(second_logits, second_logits.argmax(1))
        self.step_optimizer(teacher.classifier_adam, F.cross_entropy(logits[:count], labels) + feedback)

    def evaluate(self, count: int, autocast: bool = False) -> None:
        """Score `count` faces. The toolkit scores in float32 and extracts features under `autocast`."""
        faces = PilFaceDataset(self.shards, self.image_size, 0, plain_view=True)
        faces.rows, self.autocast_dtype = np.resize(faces.rows, count), self.autocast_dtype if autocast else None
        batches = DataLoader(faces, 128, num_workers=self.core_count, pin_memory=self.device.type == "cuda")
        torch.cat(
            [
                self.student.classifier(self.encode_images(self.student, self.prepare_images(views)))
                for views, _ in batches
            ]
        ).cpu()

    def extract_features(self, count: int) -> None:
        self.evaluate(count, autocast=True)
