"""argmin_a price'a + sum_i d_i a_i^2 / 2 + h(a), for a diagonal d and any sum h of penalties.

L1 and Box act on each coordinate alone. Every other built-in term couples the coordinates through one number:
|a|_2 adds a multiplier to d, |a|_1^2 adds one to the L1 weight, and the simplex adds one to the price. So the
minimiser is a nest of scalar equations, and the common ones have closed forms.
"""

from __future__ import annotations

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxlc.model.columns import largest, length, ratio, total
from jaxlc.model.penalties.divergences import Divergence
from jaxlc.model.penalties.terms import Terms
from jaxlc.model.solvers import Map, descend, fixed_point, root


def direct_form(terms: Terms, R: Array) -> tuple[Array | bool, Array | None]:
    """Whether R [k, k] has the form for which `minimise` is quickest, and the d to pass it if so."""
    if terms.customs:
        return jnp.all(R[0, 0] * jnp.eye(len(R)) == R) & (R[0, 0] > 0), R[:1, :1]
    if len(R) == 1:
        return True, R
    if terms.divergences and not terms.radial:
        return jnp.all(R == 0), None
    d = R[:1, :1] if only_norms(terms) else jnp.diagonal(R)[:, None]
    return jnp.all(d * jnp.eye(len(R)) == R), d


def minimise(terms: Terms, price: Array, d: Array | None) -> Array:
    """The minimisers [k, m] for prices [k, m].

    d broadcasts against them. One row means a multiple of I, which custom terms need. None means 0, for divergences.
    """
    if d is None:
        return _on_simplex(terms, price, None)
    if terms.customs:
        return _with_customs(terms, price, jnp.broadcast_to(d[:1], (1, price.shape[1])))
    if len(price) == 1:
        return _scalar(terms, price, d)
    if not terms.radial:
        return _without_radial(terms, price, d)
    return _isotropic(terms, price, d) if len(d) == 1 and only_norms(terms) else _radial(terms, price, d)


def only_norms(terms: Terms) -> bool:
    """Whether there is an L2 or a Ball, with at most an L1 beside them."""
    return terms.radial and not terms.simplex and terms.squared is None and terms.low is None


def _pull(terms: Terms, price: Array) -> Array:
    """What is left of -price once the L1 weight is paid."""
    return -price if terms.l1 is None else jnp.clip(price, -terms.l1, terms.l1) - price


def _boxed(terms: Terms, a: Array) -> Array:
    return a if terms.low is None else jnp.clip(a, terms.low, terms.high)


def _separable(terms: Terms, price: Array, d: Array) -> Array:
    return _boxed(terms, _pull(terms, price) / d)


def _scalar(terms: Terms, price: Array, d: Array) -> Array:
    """With one action L2 is L1, a ball is a box, and |a|_1^2 is a^2."""
    if terms.simplex:
        return jnp.ones_like(price)
    if terms.radius is not None:
        terms += Terms(low=-terms.radius, high=terms.radius)
    return _separable(terms + Terms(l1=terms.l2), price, d if terms.squared is None else d + 2 * terms.squared)


def _isotropic(terms: Terms, price: Array, d: Array) -> Array:
    """L1, L2 and Ball for d a multiple of I: threshold each coordinate, then the length."""
    pull = _pull(terms, price)
    size = length(pull)
    reach = (size if terms.l2 is None else jnp.maximum(size - terms.l2, 0.0)) / d[:1]
    return pull * ratio(reach if terms.radius is None else jnp.minimum(reach, terms.radius), size)


def _radial(terms: Terms, price: Array, d: Array) -> Array:
    """Add to d the least mu for which mu |a| >= l2 and |a| <= radius."""
    eps, pull = jnp.finfo(price.dtype).eps, _pull(terms, price)
    off = jnp.zeros(price[:1].shape, bool)
    if terms.l2 is not None and not terms.simplex:
        size = length(jnp.where(_boxed(terms, pull) == 0, 0.0, pull))
        off = (size <= terms.l2) & jnp.all(_boxed(terms, jnp.zeros((len(price), 1))) == 0)
    scale = largest(d) + sum(divergence.weight for divergence in terms.divergences)
    least = lax.stop_gradient(eps**2 * scale)

    def residual(mu: Array) -> Array:
        size, slack = length(_without_radial(terms, price, d + mu)), mu / least - 1
        if terms.l2 is not None:
            slack = jnp.where(terms.l2 > 0, jnp.minimum(slack, ratio(mu * size, terms.l2) - 1), slack)
        if terms.radius is not None:
            slack = jnp.where(size > 0, jnp.minimum(slack, ratio(terms.radius, size) - 1), slack)
        return jnp.where(off, 0.0, slack)

    mu = root(residual, least, scale / eps**2, jnp.broadcast_to(least, off.shape))
    return jnp.where(off, 0.0, _without_radial(terms, price, d + mu))


def _without_radial(terms: Terms, price: Array, d: Array) -> Array:
    if terms.simplex:
        return _on_simplex(terms, price, d)
    if terms.squared is None:
        return _separable(terms, price, d)
    pull, rate = _pull(terms, price), 2 * terms.squared

    def action(toll: Array) -> Array:
        return _separable(terms._replace(l1=toll), -pull, d)

    if terms.low is None:
        return action(rate * _water_level(jnp.abs(pull), d, 0.0, 1.0, rate))
    most = lax.stop_gradient(rate * total(jnp.abs(action(jnp.zeros(())))))
    return action(root(lambda toll: ratio(toll - rate * total(jnp.abs(action(toll))), most), 0 * most, most, 0 * most))


def _water_level(height: Array, d: Array, volume: float, leak: float, rate: Array | float = 1.0) -> Array:
    """The z [1, m] with sum_i max(height_i - rate z, 0) / d_i = volume + leak z.

    Counting only some of the heights gives a lower z, so z is the largest over the sets of highest ones.
    """
    counted = jnp.where(height[:, None] >= height[None], 1 / d[:, None], 0.0)
    return largest((total(counted * height[:, None])[0] - volume) / (rate * total(counted)[0] + leak))


def _logits(entropies: tuple[Divergence, ...], price: Array) -> Array:
    at_one = sum(entropy.slope(jnp.zeros((len(price), 1))) for entropy in entropies)
    return -(price + at_one) / sum(entropy.weight for entropy in entropies)


def _softmax(entropies: tuple[Divergence, ...], price: Array) -> Array:
    logits = _logits(entropies, price)
    weights = jnp.exp(logits - lax.stop_gradient(largest(logits)))
    return weights / total(weights)


def _on_simplex(terms: Terms, price: Array, d: Array | None) -> Array:
    """Raise every price by the one level at which the coordinates, each minimised alone, sum to 1."""
    price = price if terms.l1 is None else price + terms.l1  # here L1 is linear, and |a|_1^2 is constant
    price = price + lax.stop_gradient(largest(-price))
    if terms.low is None and d is None and not any(divergence.power for divergence in terms.divergences):
        return _softmax(terms.divergences, price)
    if terms.low is None and d is not None and not terms.divergences:
        return _summing_to_one(lambda level: _coordinates((), price + level, d), _water_level(-price, d, 1.0, 0.0))
    ones = jnp.ones((len(price), 1))
    low, high = (0 * ones, ones) if terms.low is None else (jnp.clip(b, 0.0, ones) for b in (terms.low, terms.high))

    def action(level: Array) -> Array:
        return _boxed(terms, _coordinates(terms.divergences, price + level, d))

    def level_for(a: Array) -> Array:
        log_a = jnp.log(jnp.maximum(a, 1e-12))
        return -(price + (0 if d is None else d * a) + sum(divergence.slope(log_a) for divergence in terms.divergences))

    inside = level_for(low + (high - low) * ratio(1 - total(low), total(high - low)))
    least, most = -largest(-inside), largest(inside)
    start = jnp.clip(largest(level_for(ones)), least, most)
    return _summing_to_one(action, root(lambda level: 1 - total(action(level)), least, most, start))


def _coordinates(divergences: tuple[Divergence, ...], price: Array, d: Array | None) -> Array:
    """The a >= 0 at which price + d a + the divergences' slopes is 0; no more than e if there is a divergence."""
    if d is not None and not divergences:
        return jnp.maximum(-price, 0.0) / d
    steepest, *others = sorted(divergences, key=lambda divergence: -divergence.power)
    if d is None and not others:
        return jnp.exp(jnp.minimum(steepest.log_action(-price), 1.0))
    if not steepest.power:
        return _entropic(divergences, price, 0.0 if d is None else d)

    def rest(log_a: Array) -> Array:
        return price + (0 if d is None else d * jnp.exp(log_a)) + sum(divergence.slope(log_a) for divergence in others)

    low = jnp.minimum(steepest.log_action(-rest(jnp.ones_like(price))), 1.0)
    high = jnp.minimum(steepest.log_action(-rest(low)), 1.0)
    scale = lax.stop_gradient(steepest.weight + jnp.abs(price))
    return jnp.exp(root(lambda u: (rest(u) + steepest.slope(u)) / scale, low, high, low))


def _entropic(entropies: tuple[Divergence, ...], price: Array, d: Array | float) -> Array:
    """`_coordinates` for entropies: Wright's omega function, by Halley's method from a start within 0.4 of ln a."""
    weight = sum(entropy.weight for entropy in entropies)
    free, stiffness = _logits(entropies, price), jnp.maximum(d / weight, 1e-30)  # ln a + stiffness a = free
    argument = free + jnp.log(stiffness)
    log_a = lax.stop_gradient(jnp.where(argument < -3, free, jnp.log(jnp.logaddexp(argument, 0.0) / stiffness)))
    for _ in range(2 if price.dtype == jnp.float32 else 3):
        log_a = jnp.minimum(log_a, 1.0)
        bend = stiffness * jnp.exp(log_a)
        excess = log_a + bend - free
        log_a -= excess / (1 + bend - excess * bend / (2 + 2 * bend))
    return jnp.exp(jnp.minimum(log_a, 1.0))


def _summing_to_one(action: Map, level: Array) -> Array:
    """action(level), interpolated within the level's rounding error so that it sums to 1 however steep it is."""
    a, rounding = action(level), 8 * jnp.finfo(level.dtype).eps * jnp.abs(level)
    excess = total(a) - 1
    shift = action(level + jnp.sign(excess) * rounding) - a
    return a + lax.stop_gradient(shift * jnp.clip(ratio(-excess, total(shift)), 0.0, 1.0))


def _with_customs(terms: Terms, price: Array, d: Array) -> Array:
    """Price each custom term by a subgradient, and find those by descent on the dual problem. d is [1, m]."""
    customs, rest, (k, m) = terms.customs, terms._replace(customs=()), price.shape
    if len(customs) == 1 and not rest.present:
        return customs[0].prox(-price / d, 1 / d)

    def action(subgradients: Array) -> Array:
        return minimise(rest, price + subgradients.reshape(-1, k, m).sum(0), d)

    def gradient(subgradients: Array) -> Array:
        return -jnp.tile(action(subgradients), (len(customs), 1))

    def conjugate_prox(linear: Array, step: Array) -> Array:  # Moreau's identity
        blocks = zip(customs, linear.reshape(-1, k, m))
        return jnp.concatenate([(-v - custom.prox(-v, step[:1])) / step[:1] for custom, v in blocks])

    metric, start = len(customs) / d, jnp.zeros((len(customs) * k, m))
    solve = functools.partial(descend, gradient, conjugate_prox, metric=metric, adaptive=True)
    subgradients = fixed_point(gradient, conjugate_prox, start, metric, solve)
    a = action(subgradients)
    # Each term's own answer agrees with `a` to rounding, and is exact in its zeros and its constraint.
    zero = a == 0
    for custom, subgradient in zip(customs, subgradients.reshape(-1, k, m)):
        zero |= custom.prox(a + subgradient / d, 1 / d) == 0

    def project(_: int, a: Array) -> Array:
        a = functools.reduce(lambda a, custom: custom.nearest(a), customs, a)
        return minimise(rest.constraints, -jnp.where(zero, 0.0, a), jnp.ones((1, 1)))

    return lax.stop_gradient(lax.fori_loop(0, 8, project, lax.stop_gradient(a))) + (a - lax.stop_gradient(a))
