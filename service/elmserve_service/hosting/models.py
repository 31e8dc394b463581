"""All of a server's models: creating, finding, looking after and deleting them."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from elmserve_models.bundle import Bundle
from elmserve_models.errors import ConflictError, NotFoundError, UserError
from elmserve_service.examples.blobs import USES_BUCKET, Blobs
from elmserve_service.examples.inbox import Arrival, Inbox
from elmserve_service.hosting.catalog import DEFAULT, Catalog, ModelRecord
from elmserve_service.hosting.chores import Chores
from elmserve_service.hosting.model import HostedModel
from elmserve_service.hosting.residents import Residents
from elmserve_service.hosting.switching.switcher import Switcher
from elmserve_service.hosting.watcher import Watcher
from elmserve_service.settings import Settings
from elmserve_service.state.errors import HistoryLostError, StoreUnavailableError
from elmserve_service.state.housekeeper import Housekeeper
from elmserve_service.state.learner import Learner
from elmserve_service.state.settings import ModelSettings
from elmserve_service.state.shelf import MissingBundleError, Origin, Shelf
from elmserve_service.state.stores.protocol import Database
from elmserve_service.state.stores.urls import default_store_url, open_database

log = logging.getLogger("elmserve.state")

CHORE_SECONDS = 5.0  # between looks at the chores and the catalog
QUIET_SECONDS = 1.0  # A whole model that has gone unused for this long gets a summary.
KEPT_BETWEEN_TRIMS = 100


class Models:
    def __init__(
        self,
        settings: Settings,
        bundle: Bundle,
        on_lock_wait: Callable[[float], None],
        switcher: Switcher,
    ) -> None:
        self._settings, self._on_lock_wait, self._switcher = settings, on_lock_wait, switcher
        self.shelf = Shelf(bundle, settings.bundles_folder)
        self._database = open_database(settings.store or default_store_url(settings.home))
        self.catalog = Catalog(self._database, bundle.id)
        self.chores = Chores(self._database, bundle.id)
        self.residents = Residents(self._hosted)
        self._next_chores = 0.0
        self.default = self._hosted(ModelRecord(DEFAULT, bundle.id))
        self.learner = self.default.load().learner
        self._watcher = Watcher(self._database, self.learner, self._tidy)

    def start(self) -> None:
        try:
            self._watcher.start(self._settings.by_default, [self.catalog.store, self.chores.store])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._switcher.close()
        self._watcher.close()

    async def get(self, name: str) -> HostedModel:
        return self.default if name == DEFAULT else self._resident(await self.catalog.model(name))

    def create(
        self, name: str, bundle: str | None, settings: dict[str, Any]
    ) -> tuple[HostedModel, bool]:
        """Also tells whether it is new. One that exists stays as it is."""
        ModelSettings().changed(settings)
        wanted = self.shelf.find(bundle) if bundle is not None else None
        with suppress(NotFoundError):
            return self._resident(self.catalog.read(name)), False
        self.refuse_if_halted()
        draft = self.catalog.draft(name, wanted, settings)
        model = self._hosted(draft)
        _ = model.origin  # A bundle that cannot be loaded is refused now.
        model.blobs.store.register()
        model.blobs.aside.register()
        if (record := self.catalog.add(draft)).state_id != draft.state_id:
            self._drop(model)
        return self._resident(record), record.state_id == draft.state_id

    def delete(self, name: str) -> None:
        if name == DEFAULT:
            raise ConflictError(
                "The model 'default' cannot be deleted: erase its examples or classes."
            )
        self.refuse_if_halted()
        record = self.catalog.read(name)
        self.chores.note(record)
        self.catalog.remove(record)
        self.residents.forget(record)
        with suppress(UserError):  # Then the chore is done later.
            self._drop(self._hosted(record))

    def keep(self, model: HostedModel, arrivals: Sequence[Arrival]) -> None:
        """An inbox is trimmed while its model is whole, which a cold one must be now and then."""
        whole = model.whole
        # The learner's has read the records already, which matters once the inbox is full.
        inbox = whole.learner.inbox if whole else Inbox(model.blobs)
        inbox.keep(arrivals)
        # By chance, since a count would be lost whenever the model leaves the memory.
        if not whole and random.random() < len(arrivals) / KEPT_BETWEEN_TRIMS:
            self.chores.note(model.record)

    def refuse_if_halted(self) -> None:
        if self.learner.store_status == "halted":
            raise StoreUnavailableError(str(self.learner.store_problem))

    def _resident(self, record: ModelRecord) -> HostedModel:
        return self.default if record.name == DEFAULT else self.residents.use(record)

    def _hosted(self, record: ModelRecord) -> HostedModel:
        blobs = blobs_of(self._database, self.shelf, record, self._settings.images)
        return HostedModel(record, blobs, lambda: origin_of(self.shelf, record), self._new_learner)

    def _new_learner(self, model: HostedModel) -> Learner:
        record = model.record

        def refuse_if_deleted() -> None:
            if self.catalog.deleted([record]):
                raise NotFoundError(f"The model {record.name!r} has just been deleted.")

        rescue, note = self._settings.home / "rescue", lambda: self.chores.note(record)
        learner = Learner(
            model.origin, model.blobs, rescue, self._on_lock_wait, note, refuse_if_deleted
        )
        if record.name != DEFAULT:  # The watcher loads that one, with patience.
            self.residents.shrink()
            try:
                learner.load()
                if not learner.store.known():  # Or it would pass for untaught.
                    raise HistoryLostError(
                        f"The store {learner.store.name} has lost this model: restore its data."
                    )
            except StoreUnavailableError:
                refuse_if_deleted()
                raise
        return learner

    def _tidy(self) -> None:
        """One round of background work, for all but the default model's store."""
        self.residents.shrink()
        for model in self.residents.all():
            if whole := model.whole:
                self._look_after(model.record, whole.learner)
            if not whole or time.monotonic() - model.used_at > QUIET_SECONDS:
                model.summarise()
        self.residents.evict()
        if time.monotonic() >= self._next_chores:
            self._next_chores = time.monotonic() + CHORE_SECONDS
            if self.catalog.refresh():
                for record in self.catalog.deleted([m.record for m in self.residents.all()]):
                    self.residents.forget(record)
            self._switcher.resume(self.learner)
            self._do_chores()

    def _look_after(self, record: ModelRecord, learner: Learner) -> None:
        with suppress(UserError):
            if not learner.store_problem:
                learner.housekeeper.visit(learner.refresh())
                return
        # A state that is gone on purpose must not be rescued.
        if self.catalog.deleted([record]):
            self.residents.forget(record)
        else:
            learner.check(self._database.check_writable)

    def _do_chores(self) -> None:
        for record, notes in self.chores.due():
            try:
                if self.catalog.deleted([record]):
                    self._drop(self._hosted(record))
                elif self._is_finished(self._resident(record).load().learner):
                    self.chores.strike(notes)
            except MissingBundleError:
                pass  # It is for a replica that has the bundle.
            except UserError as error:
                log.warning("Work on a named model is put off. %s", error)

    def _is_finished(self, learner: Learner) -> bool:
        # The learner's own housekeeper rests between visits, and cannot tell meanwhile.
        housekeeper = Housekeeper(learner.blobs, learner.inbox, learner.refresh)
        switching = self._switcher.resume(learner)
        return housekeeper.visit(learner.refresh()) and not switching

    def _drop(self, model: HostedModel) -> None:
        blobs = model.blobs
        if blobs.store.known() and blobs.aside.get([USES_BUCKET])[0]:
            model.load().learner.housekeeper.empty_bucket()
        blobs.aside.drop()
        blobs.store.drop()
        self.chores.strike_all(model.record)


def blobs_of(
    database: Database, shelf: Shelf, record: ModelRecord, images_url: str | None = None
) -> Blobs:
    archive = shelf.served.archive if record.name == DEFAULT else None
    return Blobs.of(database, record.state_id, archive, images_url)


def origin_of(shelf: Shelf, record: ModelRecord) -> Origin:
    if record.name == DEFAULT:
        return Origin(shelf.served, shelf)
    bundle = shelf.untaught(record.bundle)
    return Origin(replace(bundle, model_settings=record.settings), shelf)
