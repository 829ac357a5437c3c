"""Time OST against a plain forward pass of one image, and `predict` on a short and a long video."""

import argparse
import resource
import timeit
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import torch

from faceshards.faces.align import resize_image
from faceshards.media.video import read_video
from supcon_mpl import OstOptions, Predictor
from supcon_mpl.common.console import stdout_console
from supcon_mpl.inference.ost_adapter import OstAdapter
from supcon_mpl.inference.ost_templates import OstFaces, find_training_shards, select_ost_samples

FRAME_RATE = 30


def time_ost(run: Path) -> None:
    model = Predictor(run).model
    faces = OstFaces.from_samples(select_ost_samples(model, find_training_shards(run))[0], model.settings.size)
    adapter, images = OstAdapter(model, faces, OstOptions()), faces.images[:8].to(model.detector.device)
    run_plain = torch.no_grad()(lambda: [model.detector(image[None])[0, 0].item() for image in images])
    plain_ms, adapted_ms = (
        1000 * min(timeit.repeat(function, number=1, repeat=4)) / len(images)
        for function in (run_plain, lambda: adapter.compute_margins(images, faces.landmarks[:8], range(8)))
    )
    network = f"{model.settings.backbone} at {model.settings.size} px"
    stdout_console.print(
        f"{network}: a plain pass {plain_ms:.1f} ms, OST {adapted_ms:.1f} ms, {adapted_ms / plain_ms:.1f} passes"
    )


def write_720p(source: Path, output_path: Path) -> None:
    frames = [resize_image(frame.pixels, 1280, 720) for frame in read_video(source, 10 * FRAME_RATE)]
    with av.open(str(output_path), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = 1280, 720
        for frame_index in np.resize(np.arange(len(frames)), 10 * FRAME_RATE):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frames[frame_index], format="rgb24")))
        container.mux(stream.encode())


def write_repeated(source: Path, output_path: Path, repeat_count: int) -> None:
    with av.open(str(output_path), "w") as container:
        stream = None
        for repeat_index in range(repeat_count):
            with av.open(str(source)) as clip:
                stream = stream or container.add_stream_from_template(clip.streams.video[0])
                shift = repeat_index * clip.streams.video[0].duration
                for packet in (packet for packet in clip.demux(video=0) if packet.size):
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    container.mux(packet)


def time_predict(run: Path, video: Path) -> None:
    with TemporaryDirectory() as scratch:
        short, long = Path(scratch, "short.mp4"), Path(scratch, "long.mp4")
        with torch.multiprocessing.get_context("spawn").Pool(1) as pool:  # so that its memory is not counted
            pool.apply(write_720p, (video, short))
        write_repeated(short, long, 360)
        for title, path, frames in (("10 s", short, 32), ("1 hour", long, 32), ("1 hour", long, 360)):
            predictor = Predictor(run, frames=frames)
            start = timeit.default_timer()
            scored_count = len(next(predictor(path)).faces[0].timeline)
            seconds, peak = timeit.default_timer() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            stdout_console.print(
                f"{title} of 720p, {scored_count} frames: {seconds:.2f} s; peak memory so far {peak:,} MB"
            )
            del predictor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    parser.add_argument("--video", type=Path, help="a video of a face; with it, `predict` is timed with the first run")
    args = parser.parse_args()
    if args.video:
        time_predict(args.runs[0], args.video)
    for run in args.runs:
        time_ost(run)


if __name__ == "__main__":
    main()
