"""What the tests of tiling keys share."""

# Each has one kernel. The first has four keys, and the second has one.
PLAIN, OTHER = "ROIAlignGrad", "Iou3D"
# Each has three kernels, and takes its struct from the tiling library.
LINEAR, LINEAR_GRAD = "ResizeLinear", "ResizeLinearGrad"
TWO_KERNELS = "GridSampler2D"


def keys(number):
    return {"match": ".", "keys": number}


def fault(key, do, **more):
    return {"match": f"^{PLAIN}", "key": key, "do": do, **more}


def counts(farm, build, ops=PLAIN):
    farm.finish(build, ops)
    return build.json["tiling_keys"]


def submit(site, cv, ops, *flags, **options):
    return site.farm("submit", "--tree", cv.tree, "--ops", ops, "--json", "-j", 3, *flags, **options).json
