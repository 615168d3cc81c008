"""Images: reading their files on the host, decoding and rendering them, and drawing on them."""

from data_io.images.exif_orientation import EXIF_SEARCH_BYTES as EXIF_SEARCH_BYTES  # ALIAS
from data_io.images.exif_orientation import orientation_of as orientation_of  # ALIAS
from data_io.images.exif_orientation import upright_box as turned_box  # noqa: F401  # ALIAS
from data_io.images.image_files import IMAGE_EXTENSIONS as EXTENSIONS  # noqa: F401  # ALIAS
from data_io.images.image_files import StoredImage as StoredImage  # ALIAS
from data_io.images.image_files import encode_image as encode  # noqa: F401  # ALIAS
from data_io.images.image_files import graph_can_decode as graph_can_decode  # ALIAS
from data_io.images.image_files import load_image as load  # noqa: F401  # ALIAS
from data_io.images.image_files import open_header as open_header  # ALIAS
from data_io.images.image_files import read_image_file as read_file  # noqa: F401  # ALIAS
from data_io.images.image_files import to_stored_image as store  # noqa: F401  # ALIAS
from data_io.images.pixel_arrays import image_from_array as from_array  # noqa: F401  # ALIAS
from data_io.images.pixel_arrays import is_image_field as is_image_field  # ALIAS
from data_io.images.pixel_arrays import is_image_shaped as is_picture_shaped  # noqa: F401  # ALIAS
