"""Make a `tiny-TYPE` of each type in the installed transformers, and count those that are usable."""

from vllm_spyre_tests._models import by_type, generated


def main() -> None:
    types = sorted(by_type.classes())
    generated.of_types(types)
    usable = [name for name in types if not by_type.why_unusable(name)]
    for name in sorted({*types} - {*usable}):
        print(f"{name}: {by_type.why_unusable(name)}")
    with_images = sum(map(by_type.takes_images, usable))
    print(
        f"of {len(types)} types, {len(usable) - with_images} decoders and {with_images} with images"
    )


if __name__ == "__main__":
    main()
