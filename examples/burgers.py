"""Solve Burgers' equation with a physics-informed network: Adam first, then L-BFGS.

    u_t + u u_x = (0.01 / pi) u_xx,  u(x, 0) = -sin(pi x),  u(-1, t) = u(1, t) = 0,  t in [0, 1]

The problem is from Raissi, Perdikaris and Karniadakis, "Physics-informed neural networks" (2019).
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import qmc
from tqdm import tqdm, trange

import staticgraph as sg
from staticgraph import nn

VISCOSITY, WIDTH, DEPTH, POINTS = 0.01 / np.pi, 32, 5, 4096

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=4000, help="of Adam, and again of L-BFGS")
args = parser.parse_args()


def exact(x, t):
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    y = x[..., None] - np.sqrt(4 * VISCOSITY * t)[..., None] * nodes
    kernel = weights * np.exp(-np.cos(np.pi * y) / (2 * np.pi * VISCOSITY))
    return -(np.sin(np.pi * y) * kernel).sum(-1) / kernel.sum(-1)


sg.seed(0)
main, startup = sg.Program(), sg.Program()
with sg.program_guard(main, startup):
    x, t = sg.data("x", ["points", 1]), sg.data("t", ["points", 1])
    net = nn.Sequential()
    for inputs in [2] + [WIDTH] * (DEPTH - 1):
        net.extend([nn.Linear(inputs, WIDTH), nn.Tanh()])
    net.append(nn.Linear(WIDTH, 1))
    # This form meets the initial and boundary conditions exactly, which leaves only the equation to learn.
    u = t * (1 - x * x) * net(sg.concat([4 * x, 2 * t - 1], axis=1)) - sg.sin(np.pi * x)
    residual = sg.derivative(u, t) + u * sg.derivative(u, x) - VISCOSITY * sg.derivative(u, x, order=2)
    loss = (residual**2).mean()
    sg.optimizer.Adam(sg.optimizer.lr.CosineAnnealingDecay(5e-3, args.steps, 1e-4)).minimize(loss)

across, along = qmc.Sobol(2, seed=0).random(POINTS).T[..., None]
across = 2 * across - 1
feed = {"x": 0.2 * across + 0.8 * across**3, "t": along}  # denser near x = 0, where the front steepens

began, exe = time.perf_counter(), sg.Executor()
exe.run(startup)
for _ in (bar := trange(args.steps, desc="Adam")):
    (value,) = exe.run(main, feed, [loss])
    bar.set_postfix(loss=f"{value:.2e}", refresh=False)

with tqdm(total=args.steps, desc="L-BFGS") as bar:

    def show(value):
        bar.set_postfix(loss=f"{value:.2e}", refresh=False)
        bar.update()

    result = sg.optimizer.LBFGS(max_iter=args.steps, history_size=50).run(loss, exe, feed, callback=show)
seconds = time.perf_counter() - began
print(f"L-BFGS stopped after {result.iterations} iterations ({result.reason}) with a loss of {result.loss:.2e}")

grid_x, grid_t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 101))
(found,) = exe.run(main, {"x": grid_x.reshape(-1, 1), "t": grid_t.reshape(-1, 1)}, [u], updates=[])
found, truth = found.reshape(grid_x.shape), exact(grid_x, grid_t)
print(f"relative L2 error {np.linalg.norm(found - truth) / np.linalg.norm(truth):.2e} after {seconds:.1f} s")

for row in (25, 50, 100):
    plt.plot(grid_x[row], found[row], label=f"t = {grid_t[row, 0]}")
    plt.plot(grid_x[row], truth[row], "k:")
plt.gca().set(xlabel="x", ylabel="u", title="The network, and the exact solution (dotted)")
plt.legend()
plt.savefig("burgers.png")
print("wrote burgers.png")
