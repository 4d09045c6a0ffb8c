//! Local files that only their user can read, whatever the umask.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

pub(super) const FILE_MODE: u32 = 0o600;
const FOLDER_MODE: u32 = 0o700;
const GROUP_AND_OTHERS: u32 = 0o077;

/// Creates a folder and its parents so that they outlast a power cut.
pub fn create_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() || folder == Path::new(".") {
        return Ok(());
    }
    create_folder(parent(folder))?;
    match DirBuilder::new().mode(FOLDER_MODE).create(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => File::open(parent(folder))?.sync_all(),
    }
}

/// Creates an empty file and its folders. One that is there is not opened, since closing it would
/// drop this process's locks on it.
pub fn create_file(path: &Path) -> io::Result<()> {
    create_folder(parent(path))?;
    match File::options().write(true).create_new(true).mode(FILE_MODE).open(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// Whether it is there, and the group or others have any access to it. A link has no mode.
pub fn is_open(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| {
        !found.is_symlink() && found.permissions().mode() & GROUP_AND_OTHERS != 0
    })
}

/// Takes a file, or a folder with all that it holds, from the group and others. It follows no
/// link. A failure is only told of: another user may own it, or the disk may have no modes.
pub fn restrict(path: &Path) {
    match restrict_tree(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            tracing::warn!("cannot make {} private: {error}; mend its mode", path.display());
        }
        _ => {}
    }
}

fn restrict_tree(path: &Path) -> io::Result<()> {
    if !is_open(path) {
        return Ok(());
    }
    let found = fs::metadata(path)?;
    let mode = found.permissions().mode() & !GROUP_AND_OTHERS;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    if found.is_dir() {
        for entry in fs::read_dir(path)? {
            restrict_tree(&entry?.path())?;
        }
    }
    Ok(())
}

pub(super) fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
