//! The three kinds of collection that can be grouped.

use crate::beam::{
    Element, PCollection, Pane, Paned, Trigger, TriggeredCollection, Window, Windowed,
    WindowedCollection,
};

/// What can be grouped. A [`PCollection`] is grouped as a whole when it ends, so it must be
/// bounded. A [`WindowedCollection`] is grouped in each window as it closes, and a
/// [`TriggeredCollection`] whenever its trigger fires.
pub trait Groupable: 'static {
    /// Its elements.
    type Element: Element;
    /// A result: `T` itself, `Windowed<T>` or `Paned<T>`.
    type InWindow<T: Element>: Element;

    #[doc(hidden)]
    type Wrapped: Element;

    #[doc(hidden)]
    fn into_parts(self) -> (PCollection<Self::Wrapped>, Windows);

    #[doc(hidden)]
    fn unwrap(wrapped: Self::Wrapped) -> (Window, Self::Element);

    #[doc(hidden)]
    fn wrap<T: Element>(window: Window, pane: Pane, value: T) -> Self::InWindow<T>;
}

/// The kind of a collection's windows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Windows {
    pub(super) is_global: bool,
    pub(super) merges: bool,
    pub(super) trigger: Option<Trigger>,
}

impl<E: Element> Groupable for PCollection<E> {
    type Element = E;
    type InWindow<T: Element> = T;
    type Wrapped = E;

    fn into_parts(self) -> (Self, Windows) {
        (self, Windows { is_global: true, merges: false, trigger: None })
    }

    fn unwrap(value: E) -> (Window, E) {
        (Window::GLOBAL, value)
    }

    fn wrap<T: Element>(_: Window, _: Pane, value: T) -> T {
        value
    }
}

impl<E: Element> Groupable for WindowedCollection<E> {
    type Element = E;
    type InWindow<T: Element> = Windowed<T>;
    type Wrapped = Windowed<E>;

    fn into_parts(self) -> (PCollection<Windowed<E>>, Windows) {
        (self.elements, Windows { is_global: false, merges: self.merges, trigger: None })
    }

    fn unwrap(wrapped: Windowed<E>) -> (Window, E) {
        (wrapped.window, wrapped.value)
    }

    fn wrap<T: Element>(window: Window, _: Pane, value: T) -> Windowed<T> {
        Windowed { window, value }
    }
}

impl<E: Element> Groupable for TriggeredCollection<E> {
    type Element = E;
    type InWindow<T: Element> = Paned<T>;
    type Wrapped = Windowed<E>;

    fn into_parts(self) -> (PCollection<Windowed<E>>, Windows) {
        let (merges, trigger) = (self.merges, Some(self.trigger));
        (self.elements, Windows { is_global: false, merges, trigger })
    }

    fn unwrap(wrapped: Windowed<E>) -> (Window, E) {
        (wrapped.window, wrapped.value)
    }

    fn wrap<T: Element>(window: Window, pane: Pane, value: T) -> Paned<T> {
        Paned { window, pane, value }
    }
}
