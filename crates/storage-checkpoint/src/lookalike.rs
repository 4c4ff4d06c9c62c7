//! Recognises the files that people pass for a checkpoint by mistake.

pub(crate) const UNKNOWN: &str = "it does not start with a header's length and a JSON object";

/// Says what kind of file begins with `start`, given that it is not safetensors.
pub(crate) fn describe(start: &[u8]) -> &'static str {
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start();
    let text = text.to_ascii_lowercase();
    match start {
        [] => "it is empty",
        [b'P', b'K', 3, 4, ..] => {
            "it is a zip archive, as torch.save writes; read it with tensorlend.torch.load, or \
             convert it with safetensors.torch.save_file"
        }
        [0x80, 2..=5, ..] => {
            "it is a pickle, as an old torch.save writes; read it with tensorlend.torch.load, or \
             convert it with safetensors.torch.save_file"
        }
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "it is a NumPy array",
        [0x89, b'H', b'D', b'F', ..] => "it is an HDF5 file",
        [0x1f, 0x8b, ..] => "it is compressed with gzip; unpack it",
        _ if text.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
        }
        _ if text.starts_with(b"<") => {
            "it is an HTML or XML page, probably from a failed download; download the file again"
        }
        _ if text.starts_with(b"{") => "it is JSON text",
        _ => UNKNOWN,
    }
}
