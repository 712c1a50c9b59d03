import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dlmjax import UsageError, corruption


@pytest.mark.parametrize("schedule", [corruption.linear(), corruption.cosine(), corruption.polynomial(2.5)])
def test_the_weight_is_the_rates_logarithmic_derivative(schedule):
    t = jnp.linspace(1e-3, 1, 50)
    derivative = jax.vmap(jax.grad(lambda t: jnp.log(schedule.rate(t))))(t)
    np.testing.assert_allclose(schedule.weight(t), derivative, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(schedule.rate(jnp.array([0.0, 1.0])), [0, 1], atol=1e-7)


def test_the_cosine_schedule_is_the_published_one():
    t = np.linspace(0, 1, 9)
    np.testing.assert_allclose(corruption.cosine().rate(t), np.cos(np.pi * (1 - t) / 2), atol=1e-6)


def test_a_power_below_one_is_refused():
    with pytest.raises(UsageError, match="at least 1"):
        corruption.polynomial(0.5)


def test_every_devices_rows_span_the_range():
    t = np.asarray(corruption.draw_times(jax.random.key(0), 64, (0.0, 1.0)))
    for group in t.reshape(8, 8):
        assert sorted((group * 8).astype(int)) == list(range(8))


def test_a_rows_time_is_uniform():
    t = jax.vmap(lambda key: corruption.draw_times(key, 3)[2, 0])(jax.random.split(jax.random.key(0), 4000))
    assert t.min() >= 1e-3
    np.testing.assert_allclose(np.histogram(t, 4, (0, 1))[0] / 4000, 0.25, atol=0.03)


def test_a_rows_noise_does_not_depend_on_the_batch_size():
    def noise(rows):
        t = corruption.draw_times(jax.random.key(0), rows)
        return np.asarray(corruption.draw_masks(jax.random.key(1), jnp.ones((rows, 64), bool), t))

    np.testing.assert_array_equal(noise(5), noise(16)[:5])
