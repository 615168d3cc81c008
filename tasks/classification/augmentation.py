"""RandAugment for one image, and MixUp and CutMix for a batch."""

import tensorflow as tf

# RandAugment's cut-outs and shifts are given in pixels, for ImageNet's 224.
_CUTOUT_PER_SIDE = 40 / 224
_SHIFT_PER_SIDE = 100 / 224


def rand_augment(image: tf.Tensor, magnitude: float) -> tf.Tensor:
    """Applies two of Model Garden's operations to a uint8 image."""
    from official.vision.ops import augment  # It takes seconds to import.

    side = min(image.shape[:2])
    policy = augment.RandAugment(
        magnitude=magnitude,
        cutout_const=_CUTOUT_PER_SIDE * side,
        translate_const=_SHIFT_PER_SIDE * side,
    )
    return tf.ensure_shape(policy.distort(image), image.shape)


def mix(
    images: tf.Tensor, probabilities: tf.Tensor, mixup_alpha: float, cutmix_alpha: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Mixes each example with its mirror in the batch. Given both alphas, it tosses a coin.

    Args:
        images: A batch of uint8 images.
        probabilities: Their one-hot labels.
        mixup_alpha: The parameter of MixUp's Beta distribution, or 0 for no MixUp.
        cutmix_alpha: Likewise for CutMix.

    Returns:
        The mixed images, and labels that give each class its share of the pixels.
    """

    def blend(partner_weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        pixels = tf.cast(images, tf.float32)
        pixels += partner_weights[..., None] * (pixels[::-1] - pixels)
        shares = tf.reduce_mean(partner_weights, [1, 2])[:, None]
        labels = probabilities + shares * (probabilities[::-1] - probabilities)
        return tf.cast(tf.round(pixels), tf.uint8), labels

    def mixup() -> tuple[tf.Tensor, tf.Tensor]:
        return blend(_beta(mixup_alpha, images)[:, None, None])

    def cutmix() -> tuple[tf.Tensor, tf.Tensor]:
        side_fractions = tf.sqrt(_beta(cutmix_alpha, images))
        rows, columns = (_random_span(length, side_fractions) for length in images.shape[1:3])
        return blend(rows[:, :, None] * columns[:, None, :])

    if mixup_alpha and cutmix_alpha:
        return tf.cond(tf.random.uniform([]) < 0.5, mixup, cutmix)
    return mixup() if mixup_alpha else cutmix()


def _beta(alpha: float, images: tf.Tensor) -> tf.Tensor:
    """A draw from Beta(alpha, alpha) for each image."""
    # In float64, since a small alpha gives numbers that float32 would round to equal ones.
    first, second = tf.unstack(
        tf.random.gamma([2, tf.shape(images)[0]], alpha, dtype=tf.float64), 2
    )
    return tf.cast(first / (first + second), tf.float32)


def _random_span(length: int, fractions: tf.Tensor) -> tf.Tensor:
    """For each fraction, ones over that much of `length` around a random centre, and else zeros."""
    centres = tf.random.uniform(tf.shape(fractions))
    places = (tf.range(length, dtype=tf.float32) + 0.5) / length
    return tf.cast(tf.abs(places - centres[:, None]) < fractions[:, None] / 2, tf.float32)
