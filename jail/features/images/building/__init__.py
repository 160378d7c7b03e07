"""`jail images build`. buildah builds; this package confines it, and gives it its bases.

api         the calling program: the whole build, from arguments to a stored image
bases       the calling program: the images that a Dockerfile names
buildah     the calling program: buildah's command lines
sandbox     the calling program: one run of buildah or skopeo, in a jail's network
limits      the calling program: the time, memory and disk of such a run
entering    the process that confines itself, and then becomes buildah or skopeo
steps       confined with buildah, before and after each RUN step
"""
