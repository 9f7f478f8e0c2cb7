"""Make a `tiny-TYPE` of each type in the installed transformers, and count those that are sharp."""

from vllm_spyre_tests._models import by_type, generated


def main() -> None:
    types = sorted(by_type.classes())
    generated.of_types(types)
    sharp = [name for name in types if not by_type.why_unusable(name)]
    for name in sorted({*types} - {*sharp}):
        print(f"{name}: {by_type.why_unusable(name)}")
    with_images = sum(map(by_type.takes_images, sharp))
    print(
        f"of {len(types)} types, {len(sharp) - with_images} decoders and {with_images} with images"
    )


if __name__ == "__main__":
    main()
