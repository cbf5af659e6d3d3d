// The ways to give the page photos: files, a folder, dropping, pasting and the camera.
"use strict";

const byId = (id) => document.getElementById(id);
const naturalOrder = new Intl.Collator("en", { numeric: true }).compare;
const IMAGE_START = /^(\xff\xd8|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(hei|hev|m[is]f1|avi))/s;

// `onPhotos` gets a list of { file, name } and the names that were passed over. `onFault` gets a message.
function listenForPhotos(onPhotos, onFault) {
  const take = async (chosen) => onPhotos(...(await withoutOthers(chosen)));
  const named = (file) => ({ file, name: file.webkitRelativePath || file.name });

  for (const input of ["files", "folder", "capture"].map(byId)) {
    input.onchange = () => {
      take([...input.files].map(named));
      input.value = ""; // Else the same choice would not count again.
    };
  }
  byId("choose-files").onclick = () => byId("files").click();
  byId("choose-folder").onclick = () => byId("folder").click();

  async function takeTransferred(transfer) {
    const files = [...transfer.items].filter(({ kind }) => kind === "file");
    // An item is valid only during its event.
    const entries = files.map((item) => item.webkitGetAsEntry() ?? item.getAsFile());
    try {
      const found = await Promise.all(entries.map((each) => (each instanceof File ? named(each) : filesUnder(each))));
      if (files.length) take(found.flat());
      else onFault("That was no file. Save the picture first, or copy the picture itself and paste it.");
    } catch (error) {
      onFault(`Those files could not be read (${error.message}). Use the buttons to choose them.`);
    }
  }
  document.ondragover = (event) => {
    event.preventDefault();
    document.body.classList.add("dragging");
  };
  document.ondragleave = () => document.body.classList.remove("dragging");
  document.ondragstart = (event) => event.preventDefault(); // A card's photo would be added again.
  document.ondrop = (event) => {
    event.preventDefault();
    document.body.classList.remove("dragging");
    takeTransferred(event.dataTransfer);
  };
  document.onpaste = (event) => takeTransferred(event.clipboardData);

  // A phone's own camera app is the better one, and a page on plain HTTP gets no other.
  const hasOwnApp = matchMedia("(pointer: coarse)").matches || !navigator.mediaDevices;
  const onCameraFault = (error) => onFault(`The camera did not open (${error.message}). Allow it, or choose a file.`);
  let isCameraInUse = false; // A second click may come while the camera is still starting.
  byId("use-camera").onclick = async () => {
    if (hasOwnApp) return byId("capture").click();
    if (isCameraInUse) return;
    isCameraInUse = true;
    await useCamera((file) => take([named(file)])).catch(onCameraFault);
    isCameraInUse = false;
  };
}

async function filesUnder(entry) {
  const result = (call) => new Promise(call);
  if (entry.isFile) return [{ file: await result(entry.file.bind(entry)), name: entry.fullPath.slice(1) }];
  const reader = entry.createReader();
  const found = [];
  for (let some; (some = await result(reader.readEntries.bind(reader))).length; ) {
    for (const each of some) found.push(await filesUnder(each));
  }
  return found.flat();
}

// As `vitkit predict` does, it passes over what is no image in a folder, and tries any file that was given itself.
async function withoutOthers(chosen) {
  const photos = [];
  const others = [];
  for (const each of chosen.sort((a, b) => naturalOrder(a.name, b.name))) {
    const inFolder = each.name.toLowerCase().split("/").slice(1);
    const isLitter = inFolder.some((part) => part.startsWith(".") || content.litter.includes(part));
    if (!inFolder.length || (!isLitter && (await isImage(each.file)))) photos.push(each);
    else others.push(each.name);
  }
  return [photos, others];
}

async function isImage(file) {
  if (content.suffixes.some((suffix) => file.name.toLowerCase().endsWith(suffix))) return true;
  const start = await file.slice(0, 12).arrayBuffer().catch(() => []);
  return IMAGE_START.test(String.fromCharCode(...new Uint8Array(start)));
}

// It returns once the camera is off again.
async function useCamera(onPhoto) {
  const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment", width: 1920 } });
  const dialog = byId("camera");
  const video = dialog.querySelector("video");
  byId("close-camera").onclick = () => dialog.close();
  byId("shoot").onclick = () => {
    const canvas = element("canvas", { width: video.videoWidth, height: video.videoHeight });
    const name = `camera-${new Date().toISOString().replaceAll(":", "-")}.jpg`;
    canvas.getContext("2d").drawImage(video, 0, 0);
    canvas.toBlob((blob) => onPhoto(new File([blob], name, { type: blob.type })), "image/jpeg", 0.95);
    dialog.close();
  };
  // A camera may never send a picture, so the way to close it is there from the start.
  byId("shoot").disabled = true;
  video.onplaying = () => {
    byId("shoot").disabled = false;
    byId("shoot").focus();
  };
  video.srcObject = stream;
  dialog.showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  stream.getTracks().forEach((track) => track.stop());
}
