"""The shapes that are timed, as overrides."""

SMALL = (
    "size.d_model=128 size.layers=4 size.heads=4 size.d_ff=512 tokenizer.vocab_size=50304 "
    "seq_len=256 batch.tokens=2048 batch.micro=8"
)
CPU_SHAPES = {
    "small": SMALL,
    "130m": "size=130m seq_len=1024 batch.tokens=1024 batch.micro=1",
    "tiny": "size=tiny optim=muon batch.micro=16 trainer.compile=false",
}
GPU_SHAPES = {
    "small": SMALL,
    "130m": "size=130m batch.tokens=131072 batch.micro=4",
    "1.3b": "size=1.3b batch.tokens=65536 batch.micro=2",
}
# With a vocabulary that leaves most of the work to the blocks, which are what differs.
CPU_ARCH_SHAPE = (
    "size.d_model=384 size.layers=4 size.heads=6 size.d_ff=1536 tokenizer.vocab_size=2048 "
    "seq_len=512 batch.tokens=1024 batch.micro=2"
)
ARCHS = ("vanilla", "satformer", "san", "latin")
TOY = (
    "size.d_model=32 size.heads=2 size.layers=4 size.d_ff=64 tokenizer.vocab_size=320 seq_len=64 "
    "match=depth batch.tokens=256 batch.micro=2 trainer.compile=false"
)
