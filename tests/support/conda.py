"""Programs from conda-forge."""

import asyncio

import rattler


def install(package, prefix):
    async def solve_and_install():
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [package], virtual_packages=machine)
        await rattler.install(records, target_prefix=prefix, show_progress=False)

    asyncio.run(solve_and_install())
    return prefix
