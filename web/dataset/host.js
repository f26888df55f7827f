// The host's own dialogs and notices.
import { app } from "../../../scripts/app.js";

const dialogs = () => app.extensionManager.dialog;

/** Otherwise the host would undo a step of the graph behind the dialog. Its mask editor uses the same switch. */
export function keepKeysFromGraph(signal) {
  const { maskeditor_is_opended } = app.constructor;
  app.constructor.maskeditor_is_opended = () => true;
  signal.addEventListener("abort", () => Object.assign(app.constructor, { maskeditor_is_opended }));
}

/** The host wants a Vue component. This one renders nothing, and puts `content` in its place. */
export function showDialog(name, title, content, onClose = () => {}) {
  const component = {
    inheritAttrs: false,
    render: () => "",
    mounted() {
      this.$el.after(content);
    },
    beforeUnmount: onClose,
  };
  const dialogComponentProps = { contentClass: `framekiln-dialog framekiln-${name}-dialog`, dismissOnFocusOutside: false };
  dialogs().showExtensionDialog({ key: `extension-framekiln-${name}`, title, component, dialogComponentProps });
}

export const askText = (title, message, defaultValue) => dialogs().prompt({ title, message, defaultValue });

export function askToOverwrite(message, names, hint) {
  const itemList = [...names.slice(0, 8), ...(names.length > 8 ? [`and ${names.length - 8} more`] : [])];
  return dialogs().confirm({ title: "Replace files?", message, type: "overwrite", itemList, hint });
}

export const toast = (severity, summary, detail) => app.extensionManager.toast.add({ severity, summary, detail });

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
